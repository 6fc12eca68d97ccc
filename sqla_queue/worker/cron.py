"""Cron tasks: enqueueing each tick once across all workers, and showing whether that happens."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Connection, select

from sqla_queue.connections.link import Link
from sqla_queue.handling.job import TICK_HEADER
from sqla_queue.handling.schedule import CATCH_UP, Schedule
from sqla_queue.operations.locks import try_lock
from sqla_queue.schema.columns import JobColumns
from sqla_queue.sql import registry
from sqla_queue.sql.elements import NOW
from sqla_queue.task import Enqueueable, insert_job
from sqla_queue.worker.definition import QueueDefinition

_LOCKED_RETRY = 0.1
_LONGEST_SLEEP = 30.0  # in case the database's clock is stepped
_LONGEST_GAP = timedelta(days=366 * 30)  # between two 29ths of February on the same weekday


@dataclass(frozen=True)
class ScheduleRecord:
    task: str
    queue: str
    cron: str
    timezone: str
    last_tick: datetime | None
    """By the calendar, whether or not a worker was there to enqueue it."""
    next_tick: datetime
    checked_at: datetime | None
    """When a worker last looked. `None` if none ever has."""
    is_overdue: bool
    """A tick has passed, and no worker has enqueued it."""


class Cron:
    """The chore of one cron task."""

    def __init__(self, c: JobColumns, task: Enqueueable[[]], schedule: Schedule) -> None:
        self._columns = c
        self.task = task
        self.schedule = schedule

    def __call__(self, link: Link) -> float:
        with link.transaction() as connection:
            if not try_lock(connection, self._columns, f"cron {self.task.name}"):
                return _LOCKED_RETRY
            now = connection.execute(select(NOW)).scalar_one()
            upcoming = self.advance_to(connection, now)
        return min(_LONGEST_SLEEP, (upcoming - now).total_seconds())

    def advance_to(self, connection: Connection, now: datetime) -> datetime:
        """Enqueue the ticks that are owed at `now`, and return the next one."""
        c, schedule = self._columns, self.schedule
        entry = registry.entries(c, registry.Kind.SCHEDULE)
        known = connection.execute(entry.where(c.registry.c.name == self.task.name)).first()
        described = {"cron": schedule.expression, "timezone": schedule.zone.key}
        since = datetime.fromisoformat(known.data["checked_at"]) if known else now
        ticks = schedule.owed(since, now)
        if known and any(known.data[name] != value for name, value in described.items()):
            ticks = [tick for tick in ticks if tick > now - CATCH_UP]  # it never missed older ones
        for tick in ticks:
            insert_job(connection, self.task.using(run_at=tick), {TICK_HEADER: tick.isoformat()})
        # Never backwards, so that a clock that is set back repeats no tick.
        checked_at = max(since, now)
        upcoming = schedule.next_after(checked_at)
        data = {**described, "checked_at": checked_at.isoformat(), "next": upcoming.isoformat()}
        connection.execute(
            registry.put(c, registry.Kind.SCHEDULE), {"name": self.task.name, "data": data}
        )
        return upcoming

    def record(self, checked_at: datetime | None, now: datetime) -> ScheduleRecord:
        schedule = self.schedule
        return ScheduleRecord(
            task=self.task.name,
            queue=self.task.queue,
            cron=schedule.expression,
            timezone=schedule.zone.key,
            last_tick=max(schedule.owed(now - _LONGEST_GAP, now), default=None),
            next_tick=schedule.next_after(now),
            checked_at=checked_at,
            is_overdue=bool(checked_at and schedule.next_after(checked_at) < now - CATCH_UP),
        )


def schedules(connection: Connection, definition: QueueDefinition) -> list[ScheduleRecord]:
    entries = connection.execute(registry.entries(definition.columns, registry.Kind.SCHEDULE))
    checked_at = {each.name: datetime.fromisoformat(each.data["checked_at"]) for each in entries}
    now = connection.execute(select(NOW)).scalar_one()
    crons = {chore.task.name: chore for chore in definition.chores if isinstance(chore, Cron)}
    return [crons[task].record(checked_at.get(task), now) for task in sorted(crons)]
