"""`sqla-queue list`, `show` and `dead`, which look at jobs and change nothing."""

import json
import math
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from datetime import UTC, datetime
from typing import Any

import click
from rich.table import Column, Table
from rich.text import Text

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import steps, terminal
from sqla_queue.cli.application import load_queue, queue_argument, split_off_queue, words_argument
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import POSITIVE_DURATION, filter_options, json_option
from sqla_queue.cli.spelling import warn_of_typos
from sqla_queue.cli.terminal import text
from sqla_queue.errors import JobNotFound
from sqla_queue.monitoring.formatting import counted, first_line, relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.states import job_state, job_time
from sqla_queue.passwords import without_passwords
from sqla_queue.queries.dead_letters import DeadLetterGroup, DeadLetters
from sqla_queue.queries.dependencies import Dependencies
from sqla_queue.queries.filters import JobFilter, Search, own_columns
from sqla_queue.queries.flows import RelatedJob
from sqla_queue.queries.listing import JobPage
from sqla_queue.queries.parsing import key_as_text, key_from_text
from sqla_queue.queries.records import JobRecord
from sqla_queue.schema import columns_of
from sqla_queue.schema.columns import QueueColumns

PAGE = 1_000
SEARCH_SECONDS = 30

_STYLES = {"processing": "cyan", "done": "green", "dead": "red", "cancelled": "dim"}
_OF_JOBS_ONLY = ("payload", "unique_key", "serial_key")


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
        print_json([_as_document(c, job) for job in found])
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
            _state_of(job, now),
            _attempts_of(job),
            (moment := job_time(job)) and relative(moment, now),
            job.last_error and first_line(job.last_error),
        ]
        for job in jobs
    ]
    whole = [Column(title, no_wrap=True) for title in titles]
    terminal.print_table([*whole, "Last error"], rows, empty="No jobs match.")


@click.command("show")
@words_argument("ID")
@json_option
def show_command(words: Sequence[str], as_json: bool) -> None:
    """Show one job, with its steps, attempts and tracebacks.

    \b
    Examples:
      sqla-queue show shop:jobs 42
      sqla-queue show shop:jobs 42 --json | jq .payload
    """
    queue, ids = split_off_queue(words)
    if len(ids) != 1:
        raise click.UsageError("Give the id of one job, as in: sqla-queue show shop:jobs 42")
    key = key_from_text(columns_of(queue.model), ids[0])
    with open_session(queue) as session:
        job, related = queue.get(session, key), queue.dependencies(session, key)
        now = database_time(session)
    if job is None:
        raise JobNotFound(f"{queue.table.fullname} has no job {ids[0]}, live or finished")
    document = _as_document(columns_of(queue.model), job)
    if as_json:
        print_json(document | {"dependencies": related})
        return
    console = terminal.console()
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in _facts(job, document, related, now):
        if value is not None:
            grid.add_row(text(label), text(value, multiline=True))
    console.print(grid)
    if job.steps:
        console.print()
        console.print(steps.table(job.steps, now))
    for error in job.errors:
        console.print(f"\nAttempt {error.attempt}, {_timestamp(error.at, now)}", style="bold red")
        details = without_passwords(error.traceback or error.error).rstrip()
        console.print(text(details, multiline=True), soft_wrap=True)


def _facts(
    job: JobRecord, document: dict[str, Any], related: Dependencies, now: datetime
) -> Iterator[tuple[str, object]]:
    yield "Job", key_as_text(job.id)
    yield "Task", job.task
    yield "Queue", job.queue
    yield "Status", _state_of(job, now)
    yield "Waits for", job.waits_for and steps.awaited(job.waits_for, now)
    yield "Priority", job.priority
    yield "Attempts", _attempts_of(job)
    yield "Enqueued", _timestamp(job.enqueued_at, now)
    yield "Due", _timestamp(job.run_at, now)
    yield "Expires", _timestamp(document.get("expires_at"), now)
    yield "Started", _timestamp(job.started_at, now)
    yield "Finished", _timestamp(job.finished_at, now)
    yield "Worker", job.claimed_by
    yield "Unique key", document.get("unique_key")
    yield "Serial key", document.get("serial_key")
    yield "Depends on", _listed(related.parents)
    yield "Needed by", _listed(related.children)
    yield "", "and more" if related.has_more else None
    yield from document["columns"].items()
    yield "Arguments", _pretty(document.get("payload"))
    yield "Headers", _pretty(document["headers"])
    yield "Progress", _pretty(job.progress)
    yield "Result", _pretty(job.result)
    yield "Last error", job.last_error and without_passwords(job.last_error)


def _timestamp(moment: datetime | None, now: datetime) -> str | None:
    if moment is None:
        return None
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z} ({relative(moment, now)})"


def _listed(jobs: list[RelatedJob]) -> str | None:
    return "\n".join(f"{job.id} {job.task or ''} ({job.status or 'gone'})" for job in jobs) or None


def _pretty(value: object) -> str | None:
    return None if value is None else json.dumps(value, indent=2, ensure_ascii=False, default=str)


@click.command("dead")
@queue_argument
@click.option(
    "--limit", "-n", type=click.IntRange(1), default=50, show_default=True, help="The most groups."
)
@click.option("--offset", type=click.IntRange(0), default=0, help="Skip so many groups.")
@json_option
def dead_command(queue: BaseQueue, limit: int, offset: int, as_json: bool) -> None:
    """Show dead jobs, grouped by task and cause, the largest groups first.

    In the errors, # stands for ids, addresses and whatever else is no part of the cause.

    \b
    Examples:
      sqla-queue dead shop:jobs
      sqla-queue retry shop:jobs --task charge --error-pattern 'TimeoutError: no answer in # s'
    """
    with open_session(queue) as session:
        groups, now = (
            queue.dead_letters(session, limit=limit, offset=offset),
            database_time(session),
        )
    if as_json:
        print_json(list(groups))
    else:
        _print_groups(groups, now)
    if (left := groups.groups - offset - limit) > 0:
        say(f"{counted(left, 'more group')}: add --offset {offset + limit}", stderr=True)


def _print_groups(groups: DeadLetters, now: datetime) -> None:
    rows = [
        [
            f"{group.count:,}{'+' if group.is_estimate else ''}",
            group.task,
            group.last_at and relative(group.last_at, now),
            key_as_text(group.example_id),
            group.error_pattern,
            _examples(group),
        ]
        for group in groups
    ]
    jobs = Column("Jobs", justify="right")
    empty = "No more groups." if groups.jobs else "No dead jobs."
    terminal.print_table(
        [jobs, "Task", "Latest", "Its id", "Error", "For example"], rows, empty=empty
    )


def _examples(group: DeadLetterGroup) -> str:
    """What the pattern's # stand for: the values that differ, or else the one error."""
    if group.varying or "#" not in group.error_pattern:
        return "; ".join(", ".join(values[:3]) for values in group.varying)
    return first_line(group.example_error or "")


def _state_of(job: JobRecord, now: datetime) -> Text:
    return text(job_state(job, now), _STYLES.get(job.status, ""))


def _attempts_of(job: JobRecord) -> str:
    return f"{job.attempts}/{job.max_attempts}" if job.max_attempts else str(job.attempts)


def _as_document(c: QueueColumns, job: JobRecord) -> dict[str, Any]:
    """The job as --json prints it. `columns` holds only those that the application added."""
    document = {field.name: getattr(job, field.name) for field in fields(job)}
    if c.as_jobs:
        document |= {name: job.columns[name] for name in _OF_JOBS_ONLY}
        # Only a job that has yet to start can expire.
        allowed = None if job.claimed_by else job.columns.get("expires_after")
        document["expires_at"] = allowed and job.enqueued_at.astimezone(UTC) + allowed
    document["last_error"] = job.last_error and without_passwords(job.last_error)
    document["errors"] = [
        replace(
            each,
            error=without_passwords(each.error),
            traceback=each.traceback and without_passwords(each.traceback),
        )
        for each in job.errors
    ]
    document["steps"] = [
        replace(each, error=each.error and without_passwords(each.error)) for each in job.steps
    ]
    document["waits_for"] = job.waits_for
    document["headers"] = job.columns[c.headers.key]
    document["columns"] = {name: job.columns[each.key] for name, each in own_columns(c).items()}
    return document
