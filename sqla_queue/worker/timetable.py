"""A queue's cron tasks, and whether any worker is keeping to them."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Connection, select

from sqla_queue.handling.schedule import CATCH_UP
from sqla_queue.sql import registry
from sqla_queue.sql.elements import NOW
from sqla_queue.worker.cron import Cron
from sqla_queue.worker.definition import QueueDefinition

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


def schedules(connection: Connection, definition: QueueDefinition) -> list[ScheduleRecord]:
    entries = registry.entries(definition.columns, registry.Kind.SCHEDULE)
    known = {entry.name: entry.data for entry in connection.execute(entries)}
    now = connection.execute(select(NOW)).scalar_one()
    records = []
    for chore in definition.chores:
        if isinstance(chore, Cron):
            task, schedule = chore.task, chore.schedule
            entry = known.get(task.name)
            checked_at = datetime.fromisoformat(entry["checked_at"]) if entry else None
            records.append(
                ScheduleRecord(
                    task=task.name,
                    queue=task.queue,
                    cron=schedule.expression,
                    timezone=schedule.zone.key,
                    last_tick=max(schedule.owed(now - _LONGEST_GAP, now), default=None),
                    next_tick=schedule.next_after(now),
                    checked_at=checked_at,
                    is_overdue=bool(
                        checked_at and schedule.next_after(checked_at) < now - CATCH_UP
                    ),
                )
            )
    return sorted(records, key=lambda record: record.task)
