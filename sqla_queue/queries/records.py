"""The progress of jobs whose own row cannot be written, because their handler has it locked.

It goes to the registry under the claim's token and the job's key, where readers look for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from sqlalchemy import Column, Connection, select

from sqla_queue.db import registry
from sqla_queue.schema.columns import DEFAULT_QUEUE, JobColumns, Key, QueueColumns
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

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["columns"][name]
        except KeyError:
            raise AttributeError(f"The job has no column {name!r}") from None


_AS_STORED = (
    *("priority", "attempts", "max_attempts", "enqueued_at", "run_at", "started_at"),
    *("finished_at", "claimed_by", "result", "last_error", "progress"),
)


def record_of(c: QueueColumns, row: Mapping[Any, Any]) -> JobRecord:
    """From a mapping of a row of the queue's table or its history."""
    values = {column.key: row[column.key] for column in c.table.columns if column.key in row}
    for name, column in c.mapper.columns.items():  # attributes that are named otherwise
        if isinstance(column, Column) and column.table is c.table and column.key in values:
            values.setdefault(name, values[column.key])
    key = tuple(values[column.key] for column in c.keys)
    is_job = isinstance(c, JobColumns)
    return JobRecord(
        id=key[0] if len(key) == 1 else key,
        task=values["task"] if is_job else c.mapper.class_.__name__,
        queue=values["queue"] if is_job else DEFAULT_QUEUE,
        status=Status(values[c.status.key]),
        errors=[
            AttemptError(**{**entry, "at": datetime.fromisoformat(entry["at"])})
            for entry in values[c.errors.key] or ()
        ],
        columns=values,
        **{name: values[c.prefix + name] for name in _AS_STORED},
    )


def get(connection: Connection, c: QueueColumns, key: Key) -> JobRecord | None:
    is_named = (column == value for column, value in zip(c.keys, key, strict=True))
    live = select(c.table).select_from(c.mapper).where(*is_named, c.status.is_not(None))
    row = connection.execute(live).mappings().first()
    # In this order, a job that finishes in between is still found.
    if row is None and isinstance(c, JobColumns):
        past = select(c.history).where(c.history.c.id == key[0])
        row = connection.execute(past).mappings().first()
    return None if row is None else record_of(c, row)


def with_progress(
    connection: Connection, c: QueueColumns, jobs: Sequence[JobRecord]
) -> list[JobRecord]:
    names = {
        index: f"{job.columns[c.claim_token.key]} {tuple(job.columns[k.key] for k in c.keys)!r}"
        for index, job in enumerate(jobs)
        if job.status == Status.PROCESSING
    }
    if not names:
        return list(jobs)
    entries = registry.entries(c, registry.Kind.PROGRESS)
    rows = connection.execute(entries.where(c.registry.c.name.in_(names.values())))
    found = {entry.name: entry.data for entry in rows}
    return [
        replace(job, progress=found[names[index]]) if names.get(index) in found else job
        for index, job in enumerate(jobs)
    ]
