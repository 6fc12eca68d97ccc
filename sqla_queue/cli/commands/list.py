"""`sqla-queue list`."""

import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import click
from rich.table import Column

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import load_queue
from sqla_queue.cli.jobs import as_document, attempts_text, state_text
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import POSITIVE_DURATION, filter_options, json_option
from sqla_queue.cli.spelling import warn_of_typos
from sqla_queue.cli.terminal import text
from sqla_queue.monitoring.formatting import first_line, relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.states import job_time
from sqla_queue.queries.filters import JobFilter, Search
from sqla_queue.queries.listing import JobPage
from sqla_queue.queries.parsing import key_as_text
from sqla_queue.queries.records import JobRecord
from sqla_queue.schema import columns_of

PAGE = 1_000
SEARCH_SECONDS = 30


@click.command("list")
@click.argument("name", required=False, metavar="[APP]")
@filter_options
@click.option("--limit", "-n", type=click.IntRange(1), default=50, show_default=True)
@click.option("--cursor", help="Go on from here, as an earlier call said.")
@click.option(
    "--timeout",
    type=POSITIVE_DURATION,
    help=f"Stop searching after this long. With --argument, the default is {SEARCH_SECONDS}s.",
)
@click.option("--ids", "only_ids", is_flag=True, help="Print only the ids, one a line.")
@json_option
def list_command(
    name: str | None,
    search: Search,
    limit: int,
    cursor: str | None,
    timeout: float | None,
    only_ids: bool,
    as_json: bool,
) -> None:
    """List jobs, live and finished, newest first.

    \b
    Examples:
      sqla-queue list shop:jobs --status dead
      sqla-queue list shop:jobs --argument ann@example.com
      sqla-queue list shop:jobs --task send_receipt --column tenant_id=7
      sqla-queue list shop:jobs --error timeout --ids | sqla-queue retry shop:jobs -
    """
    queue = load_queue(name)
    c = columns_of(queue.model)
    seconds = timeout or (math.inf if search.argument is None else SEARCH_SECONDS)
    found = _find(queue, search.filter(c), limit, cursor, seconds, with_steps=as_json)
    with open_session(queue) as session:
        now = database_time(session)
    if as_json:
        print_json([as_document(c, job) for job in found])
    elif only_ids:
        for job in found:
            say(key_as_text(job.id))
    elif found.jobs or not found.is_cut_short:
        _print_table(found.jobs, now)
    if not found.jobs:
        warn_of_typos(queue, search.task, search.queue)
    if not found.is_newest_first:
        say("These are in the order of their keys, not newest first.", stderr=True)
    go_on = f"add --cursor {shlex.quote(found.next_cursor or '')}"
    if found.is_cut_short:
        back_to = found.searched_back_to
        how_far = f" at jobs enqueued {relative(back_to, now)}" if back_to else ""
        say(
            f"The search stopped{how_far}. More may match: raise --timeout, or {go_on}", stderr=True
        )
    elif found.next_cursor is not None:
        say(f"There are more: raise --limit, or {go_on}", stderr=True)


def _find(
    queue: BaseQueue,
    wanted: JobFilter,
    most: int,
    cursor: str | None,
    seconds: float,
    *,
    with_steps: bool,
) -> JobPage:
    """Many pages as one, each read in a transaction of its own."""
    jobs: list[JobRecord] = []
    deadline = time.monotonic() + seconds
    with terminal.console(stderr=True).status("Searching") as progress:
        while True:
            with open_session(queue) as session:
                page = queue.find(
                    session,
                    limit=min(most - len(jobs), PAGE),
                    cursor=cursor,
                    steps=with_steps,
                    **wanted,
                )
            jobs += page
            cursor = page.next_cursor
            if cursor is None or len(jobs) >= most:
                return replace(page, jobs=jobs)
            if time.monotonic() > deadline:
                return replace(page, jobs=jobs, is_cut_short=True)
            progress.update(text(f"Found {len(jobs):,}; searching below {cursor}"))


def _print_table(jobs: Sequence[JobRecord], now: datetime) -> None:
    titles = ("ID", "Task", "Queue", "Status", "Attempts", "When")
    rows = [
        [
            key_as_text(job.id),
            job.task,
            job.queue,
            state_text(job, now),
            attempts_text(job),
            (moment := job_time(job)) and relative(moment, now),
            job.last_error and first_line(job.last_error),
        ]
        for job in jobs
    ]
    whole = [Column(title, no_wrap=True) for title in titles]
    terminal.print_table([*whole, "Last error"], rows, empty="No jobs match.")
