"""How far behind consumer groups are, at a cost that doesn't grow with the live table.

No index leads to a task's jobs, so a large table is sampled. A sample would miss a few stuck
events among a million other jobs, so what the indexes show cheaply is counted as well.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, FromClause, Subquery, func, select, true, union_all

from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch, has_status
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.jobs import lanes
from sqla_queue.queries.depths import EXACT_UP_TO, MOST_LANES
from sqla_queue.queries.sampling import sample_of
from sqla_queue.schema.columns import JobColumns

_MOST_PER_STATUS = 50_000


@dataclass
class Backlog:
    is_estimate: bool
    unfinished: int = 0
    dead: int = 0
    lag: float = 0.0


def backlogs(connection: Connection, c: JobColumns, tasks: Sequence[str]) -> dict[str, Backlog]:
    if not tasks:
        return {}
    summary = partial(_summary, tasks)
    with steered(connection, FRESH_PLANS):
        sample = sample_of(connection, c.table, whole_up_to=EXACT_UP_TO)
        readings = [(sample.read(connection, _jobs(c), summary), sample.weight)]
        if sample.is_partial:
            readings.append((connection.execute(summary(_indexed(c, tasks))).all(), 1))
    found = {task: Backlog(sample.is_partial) for task in tasks}
    for rows, weight in readings:
        for task, unfinished, dead, age in rows:
            backlog = found[task]
            backlog.unfinished = max(backlog.unfinished, unfinished * weight)
            backlog.dead = max(backlog.dead, dead * weight)
            backlog.lag = max(backlog.lag, age or 0.0)
    return found


def _jobs(c: JobColumns) -> AnySelect:
    return select(c.task, c.status, c.enqueued_at)


def _indexed(c: JobColumns, tasks: Sequence[str]) -> Subquery:
    """The jobs that indexes lead to: the oldest in the tasks' lanes, and some running and dead."""
    heads = select(lanes.lane_heads(c, c.task)).limit(constant(MOST_LANES)).subquery("heads")
    theirs = select(heads).where(heads.c.task.in_(tasks)).cte("lanes")
    share = select(constant(_MOST_PER_STATUS) // func.greatest(func.count(), constant(1)))
    front = (
        _jobs(c)
        .where(has_status(c, "pending"), lanes.same_lane(c, theirs))
        .order_by(c.run_at)
        .limit(share.select_from(theirs).correlate(None).scalar_subquery())
        .correlate(theirs)
        .lateral("front")
    )
    others = (
        _jobs(c).where(has_status(c, status)).limit(constant(_MOST_PER_STATUS))
        for status in ("processing", "dead")
    )
    return union_all(select(front).select_from(theirs.join(front, true())), *others).subquery()


def _summary(tasks: Sequence[str], jobs: FromClause) -> AnySelect:
    is_dead = jobs.c.status == constant("dead")
    age = epoch(NOW) - epoch(func.min(jobs.c.enqueued_at).filter(~is_dead))
    return (
        select(jobs.c.task, func.count().filter(~is_dead), func.count().filter(is_dead), age)
        .where(jobs.c.task.in_(tasks))
        .group_by(jobs.c.task)
    )
