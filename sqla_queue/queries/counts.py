"""How many jobs are in each status."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, func, select

from sqla_queue.db.expressions import one_of
from sqla_queue.jobs.presence import WorkerRecord
from sqla_queue.queries import depths, filters
from sqla_queue.queries.depths import QueueDepth
from sqla_queue.queries.sampling import WHOLE, sample_of
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.status import Status

READ_WHOLE_UP_TO = 800_000
"""Finished jobs have no index to count by, so a table with more rows than this is sampled."""


class Counts(dict[Status, int]):
    """Jobs by status. `estimated` has the statuses that were too many to count."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(Status, 0))
        self.estimated: set[Status] = set()


@dataclass(frozen=True)
class ScheduleCount:
    task: str
    schedules: int
    overdue: int
    next_tick: datetime


@dataclass(frozen=True)
class Overview:
    counts: Counts
    depths: list[QueueDepth]
    paused: list[str]
    workers: list[WorkerRecord]
    schedules: list[ScheduleCount]


def counts(
    connection: Connection,
    c: QueueColumns,
    live: Sequence[QueueDepth],
    queue: str | None = None,
    *,
    exact: bool = False,
) -> Counts:
    """Add up the depths in `live`, and count the finished jobs."""
    totals = Counts()
    for depth in live:
        for state in depths.LIVE_STATES if queue in (None, depth.queue) else ():
            status = filters.status_of({"status": state})
            assert status
            totals[status] += getattr(depth, state)
            if state in depth.estimated:
                totals.estimated.add(status)

    table = c.finished_table
    finished, column = (Status.DONE, Status.CANCELLED), table.c[c.status.key]
    rows = select(column.label("status")).where(
        one_of(column, finished), *filters.conditions(c, table, {"queue": queue})
    )
    sample = WHOLE if exact else sample_of(connection, table, whole_up_to=READ_WHOLE_UP_TO)
    for name, jobs in sample.read(
        connection, rows, lambda seen: select(seen.c.status, func.count()).group_by(seen.c.status)
    ):
        totals[Status(name)] += jobs * sample.weight
    if sample.is_partial:
        totals.estimated.update(finished)
    return totals
