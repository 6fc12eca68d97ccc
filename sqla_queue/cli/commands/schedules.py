"""`sqla-queue schedules`, which lists schedules of both kinds, or runs one now."""

import shlex
from dataclasses import asdict
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queues_argument
from sqla_queue.cli.output import enqueued, print_json, print_result, say
from sqla_queue.cli.parameters import json_option
from sqla_queue.monitoring.formatting import relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.states import (
    last_run,
    schedule_badge,
    schedule_outcomes,
    schedule_problem,
    schedule_timing,
)
from sqla_queue.monitoring.tenants import label_of
from sqla_queue.queue import JobQueue
from sqla_queue.schedules import ScheduleRecord


@click.command("schedules")
@queues_argument
@click.option("--task", "-t", help="Only the schedules of this task.")
@click.option("--name", metavar="TEXT", help="Only those whose names contain this.")
@click.option("--failing", is_flag=True, help="Only those whose latest run is dead.")
@click.option("--overdue", is_flag=True, help="Only those with a tick that nobody has enqueued.")
@click.option("--after", metavar="NAME", help="Only those whose names come after this one.")
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(1, 1_000_000),
    default=100,
    show_default=True,
    help="For each queue.",
)
@click.option("--run", metavar="NAME", help="Enqueue this schedule's job now, as an extra tick.")
@json_option
def schedules_command(
    queues: list[BaseQueue], limit: int, run: str | None, as_json: bool, **wanted: Any
) -> None:
    """List the schedules with their latest runs, or run one now.

    \b
    Examples:
      sqla-queue schedules shop:jobs
      sqla-queue schedules shop:jobs --overdue
      sqla-queue schedules shop:jobs --run nightly
    """
    if run is not None:
        return _run(queues, run, as_json)
    documents, rows, remarks = [], [], []
    has_tenants = any(queue.schema for queue in queues)
    for queue in queues:
        with open_session(queue) as session:
            found, now = queue.schedules(session, **wanted, limit=limit + 1), database_time(session)
        documents += [{"table": label_of(queue), **asdict(each)} for each in found[:limit]]
        where = [label_of(queue)] if has_tenants else []
        rows += [[*where, *_row(each, now)] for each in found[:limit]]
        if len(found) > limit:
            last = shlex.quote(found[limit - 1].name)
            remarks.append(f"{label_of(queue)} has more: add --after {last}")
    if as_json:
        print_json(documents)
    else:
        columns = [
            "Name",
            "Task",
            "Queue",
            "When",
            "Last run",
            "Next tick",
            "State",
            "Latest runs",
            "",
        ]
        terminal.print_table(["Table"] * has_tenants + columns, rows, empty="No schedules.")
    for remark in remarks:
        say(remark, stderr=True)
    return None


def _run(queues: list[BaseQueue], name: str, as_json: bool) -> None:
    job_queues = [queue for queue in queues if isinstance(queue, JobQueue)]
    if len(job_queues) != 1:
        raise click.UsageError(
            "With --run, name the one JobQueue that has the schedule, and its --schema"
        )
    with open_session(job_queues[0]) as session:
        handle = job_queues[0].run_schedule(session, name)
        session.commit()
    print_result(*enqueued(handle), as_json=as_json)


def _row(schedule: ScheduleRecord, now: datetime) -> list[object]:
    last, upcoming = last_run(schedule), schedule.next_tick.astimezone(ZoneInfo(schedule.timezone))
    return [
        schedule.name,
        schedule.task,
        schedule.queue,
        schedule_timing(schedule),
        last and relative(last, now),
        f"{upcoming:%Y-%m-%d %H:%M:%S} ({relative(upcoming, now)})",
        terminal.badge(schedule_badge(schedule, now)),
        schedule_outcomes(schedule),
        schedule_problem(schedule),
    ]
