"""Jobs that should be running and are not, with the cause where that can be told."""

from sqlalchemy import func, or_, select, text

from sqla_queue.db.backends import GOES_BY_NAME
from sqla_queue.db.expressions import constant, from_now, has_status
from sqla_queue.db.settings import CLAIM_PLANS, configure
from sqla_queue.jobs.presence import WorkerRecord
from sqla_queue.monitoring.doctor.examination import Examination
from sqla_queue.monitoring.formatting import first_line, format_duration
from sqla_queue.monitoring.named_queues import works_queue
from sqla_queue.queries.startable import (
    Startable,
    cause_of,
    hidden_by_row_security,
    lock_on,
    startable,
)
from sqla_queue.schedules import records
from sqla_queue.worker.stuck_jobs import present_names

SECOND_LOOK = 1.5
_MOST_CAUSES = 20
_LONGEST_LEASE = 86_400

_BLOCKED_HANDLERS = text(f"""
SELECT count(*), min(blocker) FROM pg_locks JOIN pg_stat_activity USING (pid),
     LATERAL (SELECT (pg_blocking_pids(pid))[1] AS blocker) AS blocking
WHERE NOT granted AND blocker IS NOT NULL AND {GOES_BY_NAME}
  AND waitstart <= clock_timestamp() - CAST(:seconds AS float8) * interval '1 second'""")


def jobs(exam: Examination) -> None:
    connection, c, max_stall = exam.connection, exam.columns, exam.thresholds.max_stall
    names = present_names(exam.definition)
    if hidden_by_row_security(connection, c):
        exam.cannot_see("Row-level security hides jobs from this role, so they were not examined")
    if not (late := startable(connection, c, names, max_stall)):
        return
    if not exam.workers:
        # A queue without handlers is worked through the claim API, which reports no presence.
        if exam.definition.handlers:
            summary = f"No worker is running, and {late[0]}, {_since(late[0])}"
            exam.add_finding("no_worker", summary, "Start one: `sqla-queue worker`", critical=True)
        return
    _report_blocked_handlers(exam, late)
    suspects = [job for job in late if _is_passed_over(exam, job)]
    suspects += [job for job in late[:_MOST_CAUSES] if lock_on(connection, job)]
    if not suspects:
        return
    connection.execute(select(func.pg_sleep(SECOND_LOOK)))
    marks = {job.mark for job in suspects}
    stuck = [job for job in startable(connection, c, names, max_stall) if job.mark in marks]
    by_cause = {cause_of(connection, c, job): job for job in reversed(stuck[:_MOST_CAUSES])}
    for cause, job in by_cause.items():
        summary = f"Jobs don't move: {job}, {_since(job)}, but {cause.summary}"
        exam.add_finding("stuck_job", summary, cause.remedy, critical=True)


def workers(exam: Examination) -> None:
    for worker in exam.workers:
        if worker.problems:
            exam.add_finding(
                "unhealthy_worker",
                f"Worker {worker.name} is not healthy: {'; '.join(worker.problems)}",
                f"Mend that. The worker's log on {worker.host} may say more",
                critical=True,
            )


def overdue_schedules(exam: Examination) -> None:
    crons, tasks = exam.definition.crons, exam.definition.tasks
    overdue = records.page(exam.connection, exam.columns, crons, tasks, limit=2, overdue=True)
    if not overdue:
        return
    first, others = overdue[0], " and others are" if overdue[1:] else " is"
    if not any(first.task in worker.tasks for worker in exam.workers):
        cause, remedy = f"no live worker knows task {first.task}", "Start one: `sqla-queue worker`"
    else:
        cause = first_line(first.last_error or "its workers don't enqueue it")
        remedy = "See `sqla-queue schedules`, and the workers' logs"
    summary = f"Schedule {first.name}{others} overdue: {cause}"
    exam.add_finding("overdue_schedule", summary, remedy, critical=True)


def endless_leases(exam: Examination) -> None:
    """Report a job that counts as running, but that nobody will finish or take back."""
    c = exam.columns
    configure(exam.connection, CLAIM_PLANS.settings, local=True)
    is_endless = or_(
        c.lease_expires_at > from_now(_LONGEST_LEASE),
        c.claim_token.is_(None) & (c.lease_expires_at > from_now(exam.thresholds.max_wait)),
    )
    longest = select(func.concat_ws(constant(", "), *c.keys), c.lease_expires_at)
    longest = longest.where(has_status(c, "processing"), is_endless)
    longest = longest.where(c.lease_expires_at > from_now(0)).order_by(c.lease_expires_at.desc())
    if found := exam.connection.execute(longest.limit(constant(1))).first():
        exam.add_finding(
            "endless_lease",
            f"Job {found[0]} counts as running until {found[1]:%Y-%m-%d %H:%M %Z}, whether or not "
            "anybody runs it",
            f"If nobody does, set its {c.lease_expires_at.name} to now(), and it is retried",
        )


def _takers(exam: Examination, job: Startable) -> list[WorkerRecord]:
    is_row = exam.columns.as_jobs is None
    return [
        w for w in exam.workers if is_row or (job.task in w.tasks and works_queue(w, job.queue))
    ]


def _is_passed_over(exam: Examination, job: Startable) -> bool:
    if any(job.may_be_among(each.refusals) for each in exam.workers):
        return False
    room = max((each.has_had_room_for for each in _takers(exam, job)), default=0)
    return room > 0 and min(room, job.stored_for) >= exam.thresholds.max_stall


def _report_blocked_handlers(exam: Examination, late: list[Startable]) -> None:
    """Slots that are full are not at work if their handlers only wait for somebody's lock."""
    seconds = exam.thresholds.max_stall
    for worker in {each.name: each for job in late for each in _takers(exam, job)}.values():
        if worker.running < worker.concurrency:
            continue
        named = {"name": worker.application_name, "seconds": seconds}
        blocked, pid = exam.connection.execute(_BLOCKED_HANDLERS, named).one()
        if blocked:
            locker = f"backend {pid}" if pid else "a prepared transaction"
            exam.add_finding(
                "blocked_handlers",
                f"Jobs wait for worker {worker.name}, where {blocked} of {worker.concurrency} "
                f"handlers have waited over {format_duration(seconds)} for a lock of {locker}",
                "Let that transaction finish, or end it",
                critical=blocked >= worker.concurrency,
            )


def _since(job: Startable) -> str:
    return f"{format_duration(job.due_for)} after its time"
