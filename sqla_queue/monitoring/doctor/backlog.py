"""Why jobs wait: too few workers, unknown tasks or expired leases.

Waiting jobs are found from the front of each lane, so a long backlog costs no more to check.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import CTE, ColumnElement, func, select, true

from sqla_queue.db.expressions import NOW, AnyRow, AnySelect, constant, epoch, from_now, has_status
from sqla_queue.db.keys import keys_in
from sqla_queue.db.settings import CLAIM_PLANS, configure
from sqla_queue.jobs.lanes import in_lane, is_open, lane_heads
from sqla_queue.monitoring.doctor.examination import Examination
from sqla_queue.monitoring.formatting import format_duration, listed
from sqla_queue.monitoring.named_queues import has_taker, works_queue
from sqla_queue.schema.columns import QueueColumns

_MOST_LANES = 2_000
_MOST_ROWS = 10_000
_ROWS_PER_LANE = 1_000
_LONG_LAPSED = 60


def waiting(exam: Examination) -> None:
    c, heads = exam.columns, _heads(exam.columns)
    lanes = select(
        c.queue_in(heads).label("queue"),
        heads.c[c.priority.name].label("priority"),
        _due_for(heads.c.run_at),
        func.concat_ws(constant(", "), *keys_in(c, heads)).label("job"),
        is_open(c, heads).label("is_open"),
    )
    found = _rows(exam, lanes)
    if len(found) == _MOST_LANES:
        exam.cannot_see(f"Only the first {_MOST_LANES:,} lanes were searched for waiting jobs")
    due = sorted((x for x in found if x.is_open and x.seconds >= 0), key=lambda x: -x.seconds)
    values = {name: getattr(due[0], name) if due else None for name in ("job", "queue", "seconds")}
    exam.add_reading(
        "oldest_waiting", "Oldest waiting job", _wait(due[0]) if due else "none", values
    )
    late = [lane for lane in due if lane.seconds >= exam.thresholds.max_wait]
    if late:
        _report_oldest(exam, late[0])
        _report_starving(exam, late, due)


def unknown_tasks(exam: Examination) -> None:
    """Report tasks that no worker takes. Their jobs end up at the front of their lanes."""
    c = exam.columns.as_jobs
    if c is None or not (exam.workers or exam.definition.handlers):
        return
    heads = _heads(c)
    share = select(func.greatest(constant(_MOST_ROWS) // func.count(), 1)).select_from(heads)
    front = in_lane(c, heads, []).add_columns(c.task)
    limit = func.least(share.correlate(None).scalar_subquery(), constant(_ROWS_PER_LANE))
    rows = front.limit(limit).lateral("front")
    pairs = select(heads.c.queue, rows.c.task).join_from(heads, rows, true()).distinct()
    known = {task for each in exam.workers for task in each.tasks} or set(exam.definition.handlers)
    unknown, unworked = set(), defaultdict(list)
    for queue, task in _rows(exam, pairs):
        if task not in known:
            unknown.add(task)
        elif exam.workers and not has_taker(exam.workers, queue, task):
            unworked[queue].append(task)
    if unknown:
        who = "no live worker knows" if exam.workers else "this application does not define"
        exam.add_finding(
            "unknown_task",
            f"Jobs wait for tasks that {who}: {listed(sorted(unknown))}",
            "Start a worker that defines them, or cancel their jobs with `sqla-queue cancel`",
            critical=True,
        )
    for queue, tasks in sorted(unworked.items()):
        exam.add_finding(
            "unworked_queue",
            f"No live worker takes {listed(sorted(tasks))} from queue {queue}",
            f"Start a worker with --queue {queue}, or one without --queue",
            critical=True,
        )


def lapsed_leases(exam: Examination) -> None:
    c = exam.columns
    lapsed = select(epoch(NOW) - epoch(func.min(c.lease_expires_at))).where(
        has_status(c, "processing"), c.lease_expires_at < from_now(-_LONG_LAPSED)
    )
    if seconds := _rows(exam, lapsed)[0][0]:
        exam.add_finding(
            "lapsed_lease",
            f"A job's lease ran out {format_duration(seconds)} ago, and nobody has taken it back",
            "Start a worker. If one is running, end the transaction that has the job's row locked",
            critical=True,
        )


def _report_oldest(exam: Examination, lane: AnyRow) -> None:
    is_worked = any(works_queue(each, lane.queue) for each in exam.workers)
    exam.add_finding(
        "old_job",
        f"The oldest waiting job is {_wait(lane)}",
        "Add workers or concurrency, or loosen the task's limit"
        if is_worked
        else f"No live worker takes queue {lane.queue}: start one",
        critical=not is_worked,
    )


def _report_starving(exam: Examination, late: list[AnyRow], due: list[AnyRow]) -> None:
    """Late jobs starve if newer ones of a higher priority are waiting or running."""
    c = exam.columns
    running = select(c.priority, _due_for(c.run_at))
    running = running.where(has_status(c, "processing")).limit(constant(_ROWS_PER_LANE))
    youngest: dict[int, float] = {}
    for priority, seconds in [*_rows(exam, running), *((x.priority, x.seconds) for x in due)]:
        youngest[priority] = min(seconds, youngest.get(priority, seconds))
    for lane in late:
        if ahead := [p for p, age in youngest.items() if p > lane.priority and age < lane.seconds]:
            exam.add_finding(
                "starving_priority",
                f"Priority {lane.priority} is starved by newer jobs of priority {max(ahead)}. "
                f"Its first is {_wait(lane)}",
                "Add workers, give these jobs a queue with a worker of its own, or pass aging= "
                "to the queue so that waiting raises priority",
            )
            return


def _due_for(run_at: ColumnElement[Any]) -> ColumnElement[float]:
    return (epoch(NOW) - epoch(func.coalesce(run_at, NOW))).label("seconds")


def _heads(c: QueueColumns) -> CTE:
    return select(lane_heads(c)).limit(constant(_MOST_LANES)).cte("first_heads")


def _rows(exam: Examination, statement: AnySelect) -> Sequence[AnyRow]:
    configure(exam.connection, CLAIM_PLANS.settings, local=True)
    return exam.connection.execute(statement).all()


def _wait(lane: AnyRow) -> str:
    return f"job {lane.job} in queue {lane.queue}, due for {format_duration(lane.seconds)}"
