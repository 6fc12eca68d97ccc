"""Reading schedules of both kinds, a page or a count at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW, AnyRow, Condition, constant, from_now, has_status
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.queries.counts import ScheduleCount
from sqla_queue.queries.flows import RelatedJob, related_jobs
from sqla_queue.schedules import runs
from sqla_queue.schedules.declared import Cron
from sqla_queue.schedules.ticks import by_any_name
from sqla_queue.schedules.timing import CATCH_UP
from sqla_queue.schema.columns import DEFAULT_QUEUE, JobColumns, QueueColumns
from sqla_queue.status import Status
from sqla_queue.task import Enqueueable

_LONGEST_GAP = timedelta(days=366 * 30)  # between two 29ths of February on the same weekday


@dataclass(frozen=True)
class ScheduleRecord:
    task: str
    queue: str
    cron: str | None
    timezone: str
    last_tick: datetime | None
    """The last that was enqueued. For `cron=`, the last that came due, enqueued or not."""
    next_tick: datetime
    checked_at: datetime | None
    """When a worker last looked at a `cron=` schedule. `None` if none ever has."""
    is_overdue: bool
    """A tick passed over a minute ago, and no worker has enqueued it."""
    name: str
    """For `cron=`, that of the task."""
    is_stored: bool = False
    every: float | None = None
    """The seconds between ticks, if it has no cron expression."""
    arguments: dict[str, Any] = field(default_factory=dict)
    last_error: str | None = None
    """Why the next tick could not be enqueued, while that lasts."""
    runs: list[RelatedJob] = field(default_factory=list)
    """The jobs of its latest ten ticks as they are now, the latest first."""


def page(
    connection: Connection,
    c: QueueColumns,
    crons: Mapping[str, Cron],
    tasks: Mapping[str, Enqueueable[...]],
    *,
    limit: int,
    after: str | None = None,
    task: str | None = None,
    overdue: bool = False,
    name: str | None = None,
    failing: bool = False,
) -> list[ScheduleRecord]:
    if not (jobs := c.as_jobs):
        return []
    row, tasks = jobs.schedules.c, by_any_name(tasks)
    dead = select(jobs.id).where(has_status(c, "dead"))
    wanted = select(jobs.schedules, _is_overdue(jobs).label("is_overdue")).where(
        row.name > (after or ""),
        *([] if task is None else [row.task == task]),
        *([] if name is None else [_contains(row.name, name)]),
        *([_is_overdue(jobs)] if overdue else []),
        *([row.job_ids[constant(1)].in_(dead)] if failing else []),
    )
    stored = connection.execute(wanted.order_by(row.name).limit(limit)).all()
    declared = [
        each
        for each in _declared(connection, c, crons)
        if each.name > (after or "") and task in (None, each.task)
        if (each.is_overdue or not overdue) and (name or "").lower() in each.name.lower()
    ]
    of_crons = runs.of_cron_tasks(connection, jobs)
    found = [(_of_row(each, tasks), each.job_ids or []) for each in stored]
    found += [(each, of_crons.get(each.task, [])) for each in declared]
    with steered(connection, FRESH_PLANS):
        ids = [job_id for _, ids in found for job_id in ids]
        by_id = {job.id: job for job in related_jobs(connection, jobs, ids)}
    # A tick whose unique job was still waiting has the same id as the one before.
    records = [replace(each, runs=[by_id[n] for n in dict.fromkeys(ids)]) for each, ids in found]
    if failing:
        records = [each for each in records if each.runs and each.runs[0].status == Status.DEAD]
    return sorted(records, key=lambda each: each.name)[:limit]


def _contains(name: ColumnElement[str], text: str) -> Condition:
    """Names have the collation C, which knows the letter cases of ASCII only."""
    return name.collate("default").icontains(text, autoescape=True)


def counts(
    connection: Connection, c: QueueColumns, crons: Mapping[str, Cron]
) -> list[ScheduleCount]:
    if not (jobs := c.as_jobs):
        return []
    row = jobs.schedules.c
    overdue = func.count().filter(_is_overdue(jobs))
    by_task = select(row.task, func.count(), overdue, func.min(row.next_tick)).group_by(row.task)
    found = {each.task: ScheduleCount(*each) for each in connection.execute(by_task)}
    for each in _declared(connection, c, crons):
        stored = found.get(each.task, ScheduleCount(each.task, 0, 0, each.next_tick))
        found[each.task] = ScheduleCount(
            each.task,
            stored.schedules + 1,
            stored.overdue + each.is_overdue,
            min(stored.next_tick, each.next_tick),
        )
    return [found[task] for task in sorted(found)]


def _is_overdue(c: JobColumns) -> Condition:
    return c.schedules.c.next_tick < from_now(constant(-CATCH_UP.seconds))


def _of_row(row: AnyRow, tasks: Mapping[str, Enqueueable[...]]) -> ScheduleRecord:
    own_queue = tasks[row.task].queue if row.task in tasks else DEFAULT_QUEUE
    return ScheduleRecord(
        name=row.name,
        task=row.task,
        queue=(row.options or {}).get("queue", own_queue),
        cron=row.cron,
        every=row.every,
        timezone=row.timezone or "UTC",
        arguments=row.payload,
        last_tick=row.last_tick,
        next_tick=row.next_tick,
        checked_at=None,
        is_overdue=row.is_overdue,
        is_stored=True,
        last_error=row.last_error,
    )


def _declared(
    connection: Connection, c: QueueColumns, crons: Mapping[str, Cron]
) -> list[ScheduleRecord]:
    entries = connection.execute(registry.entries(c, registry.Kind.SCHEDULE))
    checked_at = {each.name: datetime.fromisoformat(each.data["checked_at"]) for each in entries}
    now = connection.execute(select(NOW)).scalar_one()
    return [_of_cron(cron, checked_at.get(task), now) for task, cron in crons.items()]


def _of_cron(cron: Cron, checked_at: datetime | None, now: datetime) -> ScheduleRecord:
    crontab = cron.crontab
    passed, upcoming = crontab.advance(now - _LONGEST_GAP, now)
    return ScheduleRecord(
        name=cron.task.name,
        task=cron.task.name,
        queue=cron.task.queue,
        cron=crontab.expression,
        timezone=crontab.zone.key,
        last_tick=max(passed, default=None),
        next_tick=upcoming,
        checked_at=checked_at,
        is_overdue=bool(checked_at and crontab.next_after(checked_at) < now - CATCH_UP),
    )
