"""Reading one job or queued row as a `JobRecord`, from the live table or from history."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Column, Connection, bindparam

from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.keys import key_types
from sqla_queue.jobs import progress
from sqla_queue.jobs.dead_hooks import abridged
from sqla_queue.jobs.fencing import HeldClaim
from sqla_queue.options import NO_PRIORITY
from sqla_queue.queries import steps
from sqla_queue.queries.steps import StepRecord
from sqla_queue.queries.stored_json import whole_rows
from sqla_queue.schema.checks import within_range
from sqla_queue.schema.columns import Key, QueueColumns, per_model
from sqla_queue.status import Status


@dataclass(frozen=True)
class AttemptError:
    """What went wrong in one attempt."""

    attempt: int
    at: datetime
    error: str
    traceback: str | None


@dataclass(frozen=True)
class JobRecord:
    """A job or a queued row as it was when read. Every other column is an attribute too."""

    id: Any
    """The primary key: a tuple if it has several columns."""
    task: str
    """For a row, its model's name."""
    queue: str
    status: Status
    priority: int
    attempts: int
    max_attempts: int | None
    enqueued_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    claimed_by: str | None
    result: Any
    last_error: str | None
    errors: list[AttemptError]
    """The latest errors, oldest first."""
    progress: dict[str, Any] | None
    columns: Mapping[str, Any]
    """The whole row."""
    steps: list[StepRecord] = field(default_factory=list)
    """Its steps and waits, in the order in which they began."""

    @property
    def waits_for(self) -> StepRecord | None:
        """The step that the job sleeps in."""
        is_asleep = self.status == Status.PENDING
        waits = (step for step in reversed(self.steps) if is_asleep and step.status == "waiting")
        return next((step for step in waits if step.claimed_at == self.started_at), None)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["columns"][name]
        except KeyError:
            raise AttributeError(f"The job has no column {name!r}") from None


_AS_STORED = (
    *("priority", "attempts", "max_attempts", "enqueued_at", "run_at", "started_at"),
    *("finished_at", "claimed_by", "result", "last_error"),
)


def record_of(c: QueueColumns, row: Mapping[Any, Any]) -> JobRecord:
    """Build a record from a row of the queue's table or of its history."""
    values = {column.key: row[column.key] for column in c.table.columns if column.key in row}
    # The model's attribute may have another name than its column. Both names work.
    for name, column in c.mapper.columns.items():
        if isinstance(column, Column) and column.table is c.table and column.key in values:
            values.setdefault(name, values[column.key])
    key = tuple(values[column.key] for column in c.keys)
    task, queue = c.task_and_queue(values)
    if c.as_jobs:
        values["payload"] = abridged(values["payload"])
    stored = {name: values[c.prefix + name] for name in _AS_STORED}
    if c.as_jobs and stored["priority"] == NO_PRIORITY:
        stored["priority"] = 0
    return JobRecord(
        id=key[0] if len(key) == 1 else key,
        task=task,
        queue=queue,
        status=Status(values[c.status.key]),
        errors=list(_errors_in(values[c.errors.key])),
        progress=reported if isinstance(reported := values[c.progress.key], dict) else None,
        columns=values,
        **stored,
    )


def _errors_in(stored: object) -> Iterator[AttemptError]:
    """What plain SQL has put among the errors is left out. It is still in `JobRecord.columns`."""
    for entry in stored if isinstance(stored, list) else ():
        with suppress(msgspec.ValidationError):
            error = msgspec.convert(entry, AttemptError)
            if error.at.tzinfo and error.at == within_range(error.at):
                yield error


def get(connection: Connection, c: QueueColumns, key: Key) -> JobRecord | None:
    parameters = dict(zip(key_types(c), key, strict=True))
    row = connection.execute(_live(c), parameters).mappings().first()
    # History is read second, so a job that finishes between the two reads is still found.
    if row is None and c.finished_table is not c.table:
        row = connection.execute(_finished(c), parameters).mappings().first()
    return None if row is None else record_of(c, row)


@per_model
def _live(c: QueueColumns) -> AnySelect:
    names = key_types(c)
    is_named = (column == bindparam(name) for column, name in zip(c.keys, names, strict=True))
    return whole_rows(c, c.table).select_from(c.mapper).where(*is_named, c.status.is_not(None))


@per_model
def _finished(c: QueueColumns) -> AnySelect:
    return whole_rows(c, c.finished_table).where(c.finished_table.c.id == bindparam("key0"))


def with_steps(
    connection: Connection, c: QueueColumns, jobs: Sequence[JobRecord], *, only_open: bool = False
) -> list[JobRecord]:
    started = [job.id for job in jobs if job.started_at]
    read = steps.open_of_jobs if only_open else steps.of_jobs
    found = read(connection, c.as_jobs, started) if c.as_jobs and started else {}
    return [replace(job, steps=found[job.id]) if job.id in found else job for job in jobs]


def with_progress(
    connection: Connection, c: QueueColumns, jobs: Sequence[JobRecord]
) -> list[JobRecord]:
    """Add the progress that running jobs keep in the registry while their rows are locked."""
    claims = {
        index: HeldClaim(tuple(job.columns[k.key] for k in c.keys), job.columns[c.claim_token.key])
        for index, job in enumerate(jobs)
        if job.status == Status.PROCESSING
    }
    found = progress.read(connection, c, list(claims.values()))
    return [
        replace(job, progress=found[claims[index]]) if claims.get(index) in found else job
        for index, job in enumerate(jobs)
    ]
