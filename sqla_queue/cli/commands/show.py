"""`sqla-queue show`."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import click
from rich.table import Column, Table

from sqla_queue.cli import steps, terminal
from sqla_queue.cli.application import split_off_queue, words_argument
from sqla_queue.cli.jobs import as_document, attempts_text, state_text
from sqla_queue.cli.output import print_json
from sqla_queue.cli.parameters import json_option
from sqla_queue.cli.terminal import text
from sqla_queue.errors import JobNotFound
from sqla_queue.monitoring.formatting import relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.passwords import without_passwords
from sqla_queue.queries.dependencies import Dependencies
from sqla_queue.queries.flows import RelatedJob
from sqla_queue.queries.parsing import key_as_text, key_from_text
from sqla_queue.queries.records import JobRecord
from sqla_queue.schema import columns_of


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
    document = as_document(columns_of(queue.model), job)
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
    yield "Status", state_text(job, now)
    yield "Waits for", job.waits_for and steps.awaited(job.waits_for, now)
    yield "Priority", job.priority
    yield "Attempts", attempts_text(job)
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
