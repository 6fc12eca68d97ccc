"""The latest runs of a schedule.

No index leads from a schedule to its jobs, since one would slow every job's end. Instead a tick
notes its job's id, and the outcome is read from that job. A stored schedule has the ids in its row,
and a cron task in the registry.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, func

from sqla_queue.db import registry
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import constant
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.schema.columns import JobColumns

KEPT = 10


def latest_first(jobs: Sequence[JobHandle]) -> list[int]:
    return [job.id for job in reversed(jobs[-KEPT:]) if job.id is not None]


def with_earlier(c: JobColumns, ids: ColumnElement[Any]) -> ColumnElement[Any]:
    """The new value of a stored schedule's `job_ids`."""
    earlier = c.schedules.c.job_ids
    joined = func.array_cat(ids, earlier, type_=earlier.type)
    # Citus takes a bare slice for an assignment to part of an array, and crashes.
    return as_subquery(joined[constant(1) : constant(KEPT)])


def of_cron_tasks(connection: Connection, c: JobColumns) -> dict[str, list[int]]:
    return {e.name: e.data for e in connection.execute(registry.entries(c, registry.Kind.RUNS))}


def note_for_cron_task(
    connection: Connection, c: JobColumns, task: str, jobs: Sequence[JobHandle]
) -> None:
    """The caller holds the task's lock."""
    if jobs:
        ids = [*latest_first(jobs), *of_cron_tasks(connection, c).get(task, ())]
        connection.execute(registry.put(c, registry.Kind.RUNS), {"name": task, "data": ids[:KEPT]})
