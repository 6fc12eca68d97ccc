"""A worker's watch over the stored schedules.

Every tick leaves a dead entry at the front of the index, and behind an old snapshot these pile up.
So a look starts from about the time of the look before. That misses a schedule which was locked
then, or committed late. A sweep starts from the very front and finds those. Sweeps are spaced in
proportion to their cost, so without an old snapshot nearly every look is one.
"""

import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from sqlalchemy import Text, cast, func, select, true

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch, from_now
from sqla_queue.loggers import get_logger
from sqla_queue.schedules.advancing import Batch
from sqla_queue.schedules.ticks import by_any_name, fail_early
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.task import Enqueueable
from sqla_queue.timing import Timed

logger = get_logger("sqla_queue.worker")

BEGINNING = datetime(1970, 1, 1, tzinfo=UTC)

_POLL_EVERY = 1
_GATHER = 0.2
"""The least time between two rounds, so that ticks which are close together share a transaction."""
_LONGEST_START = 10.0
_OVERLAP = timedelta(seconds=2)
_SWEEP_SPACING = 500
_SWEEP_SPACING_WHILE_BEHIND = 30


class Ticker:
    """The periodic call that ticks the stored schedules of the tasks that one worker has."""

    def __init__(self, c: JobColumns, tasks: Mapping[str, Enqueueable[...]]) -> None:
        self._columns = c
        self._declared = tasks
        self._tasks: Mapping[str, Enqueueable[...]] = {}
        self._looked_at: datetime | None = None
        self._backlogs: dict[str, datetime] = {}
        """For each task with more due schedules than one batch took, where they start."""
        self._sweep, self._swept_at = Timed(), 0.0
        self._is_behind = False
        """Whether a due schedule was left where only a sweep will find it."""

    def __call__(self, database: ServiceConnection) -> float:
        is_first = self._looked_at is None
        pause = self._round(database)
        # A burst worker may make only this call, so it takes the whole backlog.
        give_up_at = time.monotonic() + _LONGEST_START
        while is_first and self._backlogs and time.monotonic() < give_up_at:
            pause = self._round(database)
        return pause

    def _round(self, database: ServiceConnection) -> float:
        started, self._tasks = time.monotonic(), by_any_name(self._declared)
        now, firsts = self._look(database)
        due = {name: first for name, first in firsts.items() if first <= now}
        self._backlogs = {
            name: first for name, first in due.items() if self._tick(database, name, first, now)
        }
        self._looked_at = now
        if self._backlogs:
            return 0.0
        gaps = ((first - now).total_seconds() for first in firsts.values())
        return (_GATHER if due else min([_POLL_EVERY, *gaps])) - (time.monotonic() - started)

    def _look(self, database: ServiceConnection) -> tuple[datetime, dict[str, datetime]]:
        """The time, and each task's first schedule that is due by the next poll."""
        spacing = _SWEEP_SPACING_WHILE_BEHIND if self._is_behind else _SWEEP_SPACING
        is_sweep = time.monotonic() >= self._swept_at + spacing * self._sweep.cost
        before = self._looked_at or BEGINNING
        start = BEGINNING if is_sweep else before - _OVERLAP
        names = list(self._tasks)
        starts = [min(start, self._backlogs.get(name, start)).isoformat() for name in names]
        parameters = {"tasks_name": names, "tasks_start": starts}
        with database.statement() as connection:
            now, cost, found, times = connection.execute(_firsts(self._columns), parameters).one()
        firsts = dict(zip(found or (), (at.astimezone(UTC) for at in times or ()), strict=True))
        if is_sweep:
            self._sweep.took(cost)
            self._swept_at, self._is_behind = time.monotonic(), False
        self._is_behind |= any(first <= before for first in firsts.values())
        return now.astimezone(UTC), firsts

    def _tick(self, database: ServiceConnection, name: str, first: datetime, now: datetime) -> bool:
        with database.transaction() as connection:
            fail_early(connection)
            batch = Batch(connection, self._tasks[name], now)
            refused = batch.run(name, first)
        if refused:
            (schedule, error), others = refused[0], len(refused) - 1
            message = "Could not enqueue the schedule %r%s, and will try again"
            logger.error(message, schedule, f" and {others} more" if others else "", exc_info=error)
        return batch.has_more


@per_model
def _firsts(c: JobColumns) -> AnySelect:
    row, task = c.schedules.c, unnest("tasks", {"name": Text(), "start": Text()})
    soon = row.due_at.between(cast(task.c.start, row.due_at.type), from_now(constant(_POLL_EVERY)))
    first = select(row.due_at).where(row.task == task.c.name, soon).order_by(row.due_at)
    found = first.limit(constant(1)).lateral("_first")
    cost = epoch(func.clock_timestamp()) - epoch(NOW)
    lists = func.array_agg(task.c.name), func.array_agg(found.c.due_at)
    return select(NOW, cost, *lists).select_from(task.join(found, true()))
