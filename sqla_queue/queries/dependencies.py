"""The jobs that a job waits for, and those that wait for it."""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Column, Connection, select, true, union_all

from sqla_queue.db.expressions import constant
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns
from sqla_queue.status import Status


@dataclass(frozen=True)
class RelatedJob:
    id: int
    task: str | None
    status: Status | None
    """`None` for a job that was discarded or has left history."""


@dataclass(frozen=True)
class Dependencies:
    """A job's parents and children. Its dependencies are deleted when it finishes."""

    parents: list[RelatedJob] = field(default_factory=list)
    children: list[RelatedJob] = field(default_factory=list)
    has_more: bool = False
    """Whether either list was cut off at the limit."""


def dependencies(connection: Connection, c: QueueColumns, key: Key, limit: int) -> Dependencies:
    if not (jobs := c.as_jobs):
        return Dependencies()
    edge = jobs.dependencies.c
    with steered(connection, FRESH_PLANS):
        parents = _related(connection, jobs, edge.parent_id, edge.child_id, key[0], limit + 1)
        children = _related(connection, jobs, edge.child_id, edge.parent_id, key[0], limit + 1)
    return Dependencies(parents[:limit], children[:limit], max(len(parents), len(children)) > limit)


def _related(
    connection: Connection,
    c: JobColumns,
    theirs: Column[Any],
    ours: Column[Any],
    job_id: int,
    limit: int,
) -> list[RelatedJob]:
    ids = select(theirs.label("id")).where(ours == job_id).limit(limit).subquery("ids")
    places = (
        select(table.c.task, table.c.status).where(table.c.id == ids.c.id).correlate(ids)
        for table in (c.table, c.history)
    )
    job = union_all(*places).limit(constant(1)).lateral("job")
    rows = select(ids.c.id, job.c.task, job.c.status).select_from(ids.outerjoin(job, true()))
    return [
        RelatedJob(number, task, status and Status(status))
        for number, task, status in connection.execute(rows.order_by(ids.c.id))
    ]
