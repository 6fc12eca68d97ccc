"""Cron schedules: when they tick, and enqueueing each tick once across all workers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError

from sqla_queue import cron_spelling
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW
from sqla_queue.db.locks import try_lock
from sqla_queue.errors import DefinitionError
from sqla_queue.jobs.headers import TICK_HEADER
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import JobColumns, QueueColumns
from sqla_queue.task import Enqueueable, insert_job

CATCH_UP = timedelta(minutes=1)
"""Every tick this recent is run. Of the older ones that were missed, only the last is."""


@dataclass(frozen=True)
class Schedule:
    expression: str
    zone: ZoneInfo

    @classmethod
    def parse(cls, expression: str, timezone: str | ZoneInfo) -> Self:
        spaced = " ".join(str(expression).split())
        schedule = cls(cron_spelling.ALIASES.get(spaced.lower(), spaced), _zone(timezone))
        try:
            schedule.next_after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            raise DefinitionError(
                f"Bad cron expression {expression!r}: {str(error) or 'it never comes due'}. "
                "The fields are minute, hour, day of month, month and day of week, as in "
                "'0 3 * * *', with an optional field for seconds in front"
            ) from None
        return schedule

    def next_after(self, moment: datetime) -> datetime:
        # In the repeated hour of autumn, a fixed time is reported at its first occurrence.
        return next(tick for tick in self._ticks(moment) if tick > moment)

    def owed(self, since: datetime, now: datetime) -> list[datetime]:
        """Return the ticks to enqueue now, given that all up to `since` have been dealt with."""
        start = max(since, now - CATCH_UP)
        recent = [tick for tick in takewhile(now.__ge__, self._ticks(start)) if tick > start]
        if recent or self.next_after(since) > now:
            return recent
        # Searching backwards goes by the wall clock, so in autumn's repeated hour it misses a tick
        # of that hour's first pass. Going forwards again finds it.
        earlier = next(tick for tick in self._ticks(now, reverse=True) if tick <= now)
        return [max([earlier, *takewhile(now.__ge__, self._ticks(earlier))])]

    def _ticks(self, moment: datetime, *, reverse: bool = False) -> Iterator[datetime]:
        """The ticks from about `moment` on. The first few may lie on the wrong side of it."""
        expression = cron_spelling.standard(self.expression)
        seconds = sorted(CronSim(expression, moment).seconds, reverse=reverse)
        # cronsim allows for the clocks changing only in five fields, so seconds are added here.
        start = moment if reverse else moment - timedelta(minutes=1)
        five_fields = " ".join(expression.split()[-5:])
        for minute in CronSim(five_fields, start.astimezone(self.zone), reverse=reverse):
            # In UTC, because Python compares times in one zone by the wall clock, which is wrong
            # when clocks go back.
            yield from (minute.astimezone(UTC) + timedelta(seconds=each) for each in seconds)


def _zone(timezone: str | ZoneInfo) -> ZoneInfo:
    if isinstance(timezone, ZoneInfo):
        return timezone
    wanted = str(timezone).strip().lower()
    for name in ("UTC",) if wanted == "utc" else available_timezones():
        if name.lower() == wanted:
            return ZoneInfo(name)
    raise DefinitionError(f"Unknown time zone {timezone!r}: use a name such as 'Europe/Berlin'")


logger = get_logger("sqla_queue.worker")

_LOCKED_RETRY = 0.1
_FAILED_RETRY = 5.0
_LONGEST_SLEEP = 30.0  # in case the database's clock is stepped
_LONGEST_GAP = timedelta(days=366 * 30)  # between two 29ths of February on the same weekday


@dataclass(frozen=True)
class ScheduleRecord:
    task: str
    queue: str
    cron: str
    timezone: str
    last_tick: datetime | None
    """The last time that the schedule came due, whether or not a worker enqueued that tick."""
    next_tick: datetime
    checked_at: datetime | None
    """When a worker last looked. `None` if none ever has."""
    is_overdue: bool
    """A tick has passed, and no worker has enqueued it."""


class _TickFailed(Exception):
    """An `on_enqueue` hook may raise anything. That must hold up only its own cron task."""


class Cron:
    """The periodic call that enqueues the ticks of one cron task."""

    def __init__(self, c: JobColumns, task: Enqueueable[[]], schedule: Schedule) -> None:
        self._columns = c
        self.task = task
        self.schedule = schedule

    def __call__(self, database: ServiceConnection) -> float:
        try:
            return self._enqueue_owed(database)
        except _TickFailed as failed:
            message = "Could not enqueue the cron task %s, and will try again"
            logger.error(message, self.task.name, exc_info=failed.__cause__)
            return _FAILED_RETRY

    def _enqueue_owed(self, database: ServiceConnection) -> float:
        with database.transaction() as connection:
            if not try_lock(connection, self._columns, f"cron {self.task.name}"):
                return _LOCKED_RETRY
            now = connection.execute(select(NOW)).scalar_one()
            try:
                upcoming = self.advance_to(connection, now)
            except DBAPIError:
                raise
            except BaseException as error:
                raise _TickFailed from error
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
            # The schedule has changed, so its older ticks were never due and were not missed.
            ticks = [tick for tick in ticks if tick > now - CATCH_UP]
        for tick in ticks:
            insert_job(connection, self.task.using(run_at=tick), {TICK_HEADER: tick.isoformat()})
        # `checked_at` never goes backwards, so that a clock that is set back repeats no tick.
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


def schedules(
    connection: Connection, c: QueueColumns, crons: Mapping[str, Cron]
) -> list[ScheduleRecord]:
    entries = connection.execute(registry.entries(c, registry.Kind.SCHEDULE))
    checked_at = {each.name: datetime.fromisoformat(each.data["checked_at"]) for each in entries}
    now = connection.execute(select(NOW)).scalar_one()
    return [crons[task].record(checked_at.get(task), now) for task in sorted(crons)]
