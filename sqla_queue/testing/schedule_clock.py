"""The time of schedules in `drain()`.

Jobs are made older as time passes, but a cron expression needs a date. So schedules go by a clock
that is ahead of the database's. The registry holds by how much, from one `drain()` to the next.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection, func, select, update

from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW, one_of
from sqla_queue.schedules.advancing import Batch
from sqla_queue.schedules.stored import timing_of
from sqla_queue.schedules.ticker import BEGINNING
from sqla_queue.schedules.ticks import by_any_name
from sqla_queue.schema.columns import JobColumns
from sqla_queue.worker.definition import QueueDefinition


class ScheduleClock:
    """The clock stands still while handlers run, so that a slow handler causes no tick."""

    def __init__(self, connection: Connection, c: JobColumns) -> None:
        self._columns = c
        self._started_at: datetime = connection.execute(select(NOW)).scalar_one().astimezone(UTC)
        saved = connection.execute(registry.entries(c, registry.Kind.TEST_CLOCK)).first()
        self._ahead = timedelta(seconds=saved.data["ahead"] if saved else 0)
        self._set_at: datetime = saved.updated_at if saved else self._started_at

    @property
    def _now(self) -> datetime:
        return self._started_at + self._ahead

    def tick(
        self, connection: Connection, definition: QueueDefinition, *, crons: bool
    ) -> Sequence[timedelta]:
        """Enqueue what is owed, and return the times until next ticks. A refusal is raised."""
        self._adopt_new(connection)
        now, ahead, row = self._now, self._ahead, self._columns.schedules.c
        declared = definition.crons.values() if crons else ()
        upcoming = [cron.advance_to(connection, now, ahead) for cron in declared]
        tasks = by_any_name(definition.tasks)
        ours = one_of(row.task, tasks)
        firsts = select(row.task, func.min(row.due_at)).where(ours).group_by(row.task)
        for name, first in connection.execute(firsts.order_by(row.task)).all():
            has_more = first <= now
            while has_more:
                batch = Batch(connection, tasks[name], now, ahead)
                for _, error in batch.run(name, BEGINNING):
                    raise error
                has_more = batch.has_more
        upcoming += (first for _, first in connection.execute(firsts) if first > now)
        return [tick - now for tick in upcoming]

    def let_pass(self, connection: Connection, time: timedelta) -> None:
        self._adopt_new(connection)
        self._ahead += time
        self._save(connection)

    def _adopt_new(self, connection: Connection) -> None:
        """`schedule()` counts a first tick from the database's time, so count it again."""
        if not self._ahead:
            return
        schedules = self._columns.schedules
        new = connection.execute(select(schedules).where(schedules.c.timed_at > self._set_at)).all()
        for row in new:
            since = min(row.timed_at + self._ahead, self._now)
            first = timing_of(row.cron, row.timezone, row.every, anchor=since).next_after(since)
            named = update(schedules).where(schedules.c.name == row.name)
            connection.execute(named.values(next_tick=first, due_at=first))
        if new:
            self._save(connection)

    def _save(self, connection: Connection) -> None:
        put = registry.put(self._columns, registry.Kind.TEST_CLOCK)
        entry = {"name": "", "data": {"ahead": self._ahead.total_seconds()}}
        updated_at = self._columns.registry.c.updated_at
        self._set_at = connection.execute(put.returning(updated_at), entry).scalar_one()
