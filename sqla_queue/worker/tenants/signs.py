"""What the scout asks of each tenant. Each is a `Sign`, which an index answers at once."""

from sqlalchemy import and_, exists, false, func, or_, select, true

from sqla_queue.db.expressions import Condition, constant, from_now, has_status, one_of
from sqla_queue.jobs import adoption, expiry, leases
from sqla_queue.jobs.lanes import is_open
from sqla_queue.jobs.routing import is_unrouted
from sqla_queue.schedules.ticks import by_any_name
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.settings import WorkerSettings

# The scout looks ahead, so that nothing comes due unseen between two of its polls.
_SOON = from_now(constant(5))
_MOST_READ = 100


def has_due_jobs(definition: QueueDefinition, settings: WorkerSettings) -> Condition:
    """Whether a survey may find something. If too many jobs are due to tell, it may."""
    c, jobs = definition.columns, definition.columns.as_jobs
    due = (
        select(*c.lane_columns, *([jobs.task] if jobs else []))
        .where(has_status(c, "pending"), c.run_at <= _SOON)
        .order_by(c.lane_id, c.run_at)
        .limit(constant(_MOST_READ))
        .subquery("_due")
    )
    is_ours = is_open(c, due)
    has_signals: Condition = false()
    if jobs:
        is_worked = one_of(due.c.queue, settings.queues) if settings.queues else true()
        is_ours = and_(
            one_of(due.c.task, definition.handlers), or_(is_unrouted(due), is_worked & is_ours)
        )
        has_signals = exists().where(jobs.signals.c.transaction_id >= constant(0))
    if settings.burst:  # it also stays for the jobs that a dead worker holds
        has_signals |= exists().where(has_status(c, "processing"))
    may_be_ours = or_(func.bool_or(is_ours), func.count() == constant(_MOST_READ))
    return or_(select(may_be_ours).select_from(due).scalar_subquery(), has_signals)


def has_lapsed(definition: QueueDefinition, _: WorkerSettings) -> Condition:
    return exists().where(leases.is_expired(definition.columns))


def has_unadopted(definition: QueueDefinition, _: WorkerSettings) -> Condition:
    return adoption.has_unadopted(definition.columns)


def has_overdue(definition: QueueDefinition, _: WorkerSettings) -> Condition:
    jobs = definition.columns.as_jobs
    return expiry.has_overdue(jobs).scalar_subquery() if jobs else false()


def has_due_schedules(definition: QueueDefinition, _: WorkerSettings) -> Condition:
    jobs = definition.columns.as_jobs
    assert jobs
    row = jobs.schedules.c
    return exists().where(one_of(row.task, by_any_name(definition.tasks)), row.due_at <= _SOON)
