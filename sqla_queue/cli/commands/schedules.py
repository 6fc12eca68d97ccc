"""`sqla-queue schedules`."""

from dataclasses import asdict
from datetime import datetime
from zoneinfo import ZoneInfo

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queues_argument
from sqla_queue.cli.output import print_json
from sqla_queue.cli.parameters import json_option
from sqla_queue.monitoring.formatting import relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.states import schedule_badge
from sqla_queue.worker.cron import ScheduleRecord


@click.command("schedules")
@queues_argument
@json_option
def command(queues: list[BaseQueue], as_json: bool) -> None:
    """List the cron tasks and their next ticks.

    \b
    Example:
      sqla-queue schedules shop:jobs
    """
    documents, rows = [], []
    for queue in queues:
        with open_session(queue) as session:
            schedules, now = queue.schedules(session), database_time(session)
        documents += [{"table": queue.table.fullname, **asdict(each)} for each in schedules]
        rows += [_row(each, now) for each in schedules]
    if as_json:
        print_json(documents)
    else:
        columns = ["Task", "Queue", "Cron", "Time zone", "Next tick", "State"]
        terminal.print_table(columns, rows, empty="No task has a schedule.")


def _row(schedule: ScheduleRecord, now: datetime) -> list[object]:
    tick = schedule.next_tick.astimezone(ZoneInfo(schedule.timezone))
    return [
        schedule.task,
        schedule.queue,
        schedule.cron,
        schedule.timezone,
        f"{tick:%Y-%m-%d %H:%M:%S} ({relative(tick, now)})",
        terminal.badge(schedule_badge(schedule)),
    ]
