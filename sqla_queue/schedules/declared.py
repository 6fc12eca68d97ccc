"""The schedules that tasks declare with `cron=`. The registry holds how far each has got."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection, select

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW
from sqla_queue.db.locks import lock, try_lock
from sqla_queue.db.savepoints import savepoint
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.loggers import get_logger
from sqla_queue.schedules import runs
from sqla_queue.schedules.ticks import NO_TIME, Tick, enqueue_ticks, fail_early, is_own_fault
from sqla_queue.schedules.timing import CATCH_UP, Crontab
from sqla_queue.schema.columns import JobColumns
from sqla_queue.task import Enqueueable

logger = get_logger("sqla_queue.worker")

_LOCKED_RETRY = 0.1
_FAILED_RETRY = 5.0
_LONGEST_SLEEP = 30.0  # in case the database's clock is stepped


class Cron:
    """The periodic call that enqueues the ticks of one cron task."""

    def __init__(self, c: JobColumns, task: Enqueueable[[]], crontab: Crontab) -> None:
        self._columns = c
        self.task = task
        self.crontab = crontab
        self._names = (task.name, *task._template.aliases)

    def __call__(self, database: ServiceConnection, longest: float = _LONGEST_SLEEP) -> float:
        with database.transaction() as connection:
            if not all(try_lock(connection, self._columns, f"cron {name}") for name in self._names):
                return _LOCKED_RETRY
            fail_early(connection)
            now = connection.execute(select(NOW)).scalar_one()
            try:
                with savepoint(connection):
                    upcoming = self.advance_to(connection, now)
            except Exception as error:
                if not is_own_fault(error):
                    raise
                message = "Could not enqueue the cron task %s, and will try again"
                logger.error(message, self.task.name, exc_info=error)
                return _FAILED_RETRY
        return min(max(longest, _LONGEST_SLEEP), (upcoming - now).total_seconds())

    def advance_to(
        self, connection: Connection, now: datetime, ahead: timedelta = NO_TIME
    ) -> datetime:
        """Enqueue the ticks that are owed at `now`, and return the next one."""
        c, crontab = self._columns, self.crontab
        entries = registry.entries(c, registry.Kind.SCHEDULE)
        found = connection.execute(entries.where(c.registry.c.name.in_(self._names)))
        described = {"cron": crontab.expression, "timezone": crontab.zone.key}
        # Workers from before a rename tick this schedule under the former name, so both entries
        # move together.
        known = {
            each.name: each.data
            for each in found
            if each.name == self.task.name or described.items() <= each.data.items()
        }
        checks = (datetime.fromisoformat(each["checked_at"]) for each in known.values())
        since = max(checks, default=now)
        owed, upcoming = crontab.advance(since, now)
        if not all(described.items() <= each.items() for each in known.values()):
            # The schedule has changed, so its older ticks were never due and were not missed.
            owed = [tick for tick in owed if tick > now - CATCH_UP]
        jobs = enqueue_ticks(connection, c, [Tick(self.task, at) for at in owed], ahead)
        runs.note_for_cron_task(connection, c, self.task.name, jobs)
        # `checked_at` never goes backwards, so that a clock that is set back repeats no tick.
        checked_at = max(since, now)
        data = {**described, "checked_at": checked_at.isoformat(), "next": upcoming.isoformat()}
        for name in {self.task.name, *known}:
            put = registry.put(c, registry.Kind.SCHEDULE)
            connection.execute(put, {"name": name, "data": data})
        return upcoming

    def run_now(self, connection: Connection) -> JobHandle:
        """Enqueue an extra tick."""
        lock(connection, self._columns, f"cron {self.task.name}")
        now = connection.execute(select(NOW)).scalar_one().astimezone(UTC)
        jobs = enqueue_ticks(connection, self._columns, [Tick(self.task, now)])
        runs.note_for_cron_task(connection, self._columns, self.task.name, jobs)
        return jobs[0]
