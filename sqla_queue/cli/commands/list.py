"""`sqla-queue list`."""

import shlex
from collections.abc import Sequence
from datetime import datetime

import click
from rich.table import Column

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import job_details, terminal
from sqla_queue.cli.application import load_queue
from sqla_queue.cli.filtering import filter_options, warn_of_typos
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import json_option
from sqla_queue.monitoring.formatting import first_line, relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.states import job_time
from sqla_queue.operations.reading.filters import JobFilter, Search
from sqla_queue.operations.reading.parsing import key_as_text
from sqla_queue.operations.records import JobRecord
from sqla_queue.schema import columns_of

PAGE = 1_000


@click.command("list")
@click.argument("name", required=False, metavar="[APP]")
@filter_options
@click.option("--limit", "-n", type=click.IntRange(1), default=50, show_default=True)
@click.option("--cursor", metavar="ID", help="Go on below this id.")
@click.option("--ids", "only_ids", is_flag=True, help="Print only the ids, one a line.")
@json_option
def command(
    name: str | None,
    search: Search,
    limit: int,
    cursor: str | None,
    only_ids: bool,
    as_json: bool,
) -> None:
    """List jobs, live and finished, highest id first.

    \b
    Examples:
      sqla-queue list shop:jobs --status dead
      sqla-queue list shop:jobs --task send_receipt --column tenant_id=7
      sqla-queue list shop:jobs --error timeout --ids | sqla-queue retry shop:jobs -
    """
    queue = load_queue(name)
    c = columns_of(queue.model)
    jobs = _find(queue, search.filter(c), limit + 1, cursor)
    shown = jobs[:limit]
    if as_json:
        print_json([job_details.as_document(c, job) for job in shown])
    elif only_ids:
        for job in shown:
            say(key_as_text(job.id))
    else:
        with open_session(queue) as session:
            now = database_time(session)
        _print_table(shown, now)
    if not jobs:
        warn_of_typos(queue, search.task, search.queue)
    if len(jobs) > limit:
        last = shlex.quote(key_as_text(shown[-1].id))
        say(f"There are more: raise --limit, or add --cursor {last}", stderr=True)


def _find(
    queue: BaseQueue, wanted: JobFilter, most: int, cursor: str | None
) -> Sequence[JobRecord]:
    jobs: list[JobRecord] = []
    with terminal.console(stderr=True).status("Searching") as progress:
        while True:
            with open_session(queue) as session:
                page = queue.find(
                    session, limit=min(most - len(jobs), PAGE), cursor=cursor, **wanted
                )
            jobs += page
            cursor = page.next_cursor
            if cursor is None or len(jobs) >= most:
                return jobs
            progress.update(terminal.text(f"Found {len(jobs):,}; searching below {cursor}"))


def _print_table(jobs: Sequence[JobRecord], now: datetime) -> None:
    titles = ("ID", "Task", "Queue", "Status", "Attempts", "When")
    rows = [
        [
            key_as_text(job.id),
            job.task,
            job.queue,
            job_details.state_of(job, now),
            job_details.attempts_of(job),
            (moment := job_time(job)) and relative(moment, now),
            job.last_error and first_line(job.last_error),
        ]
        for job in jobs
    ]
    whole = [Column(title, no_wrap=True) for title in titles]
    terminal.print_table([*whole, "Last error"], rows, empty="No jobs match.")
