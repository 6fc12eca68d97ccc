"""Schedules, declared with `cron=` or stored with `schedule()`. Each tick is enqueued once."""

from sqla_queue.schedules.records import ScheduleRecord

__all__ = ["ScheduleRecord"]
