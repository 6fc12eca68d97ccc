"""Rescheduling: giving jobs that wait another time, priority or named queue."""

from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict

from sqlalchemy import Double, Update, case, false, func, literal, or_
from sqlalchemy.orm import Session

from sqla_queue import options as check
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import (
    NOW,
    Condition,
    Values,
    constant,
    from_now,
    one_of,
    update_queue,
)
from sqla_queue.db.sessions import connection_for
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs import notify
from sqla_queue.schema.checks import within_range
from sqla_queue.schema.columns import QueueColumns


class Move(TypedDict, total=False):
    """What is `None` or left out stays as it is."""

    delay: Duration | None
    """From now. 0 means "run now"."""
    run_at: datetime | None
    priority: int | None
    queue: str | None


def reschedule(session: Session, c: QueueColumns, where: Sequence[Condition], move: Move) -> int:
    statement = rescheduling(c, move).where(*where)
    count = connection_for(session, c).execute(statement).rowcount
    if count:
        notify.announce(session, c)
    return count


def rescheduling(c: QueueColumns, move: Move) -> Update:
    """Check `move`, and build the UPDATE that makes it for every job that waits."""
    check.known(move, Move, "reschedule")
    if all(value is None for value in move.values()):
        raise ArgumentError(
            "Say what to change: delay (0 runs them now), run_at, priority or queue"
        )
    values = _lane_values(c, move)
    changes_lane = or_(false(), *(column != value for column, value in values.items()))
    due = c.run_at.expression
    if (delay := check.delay(move.get("delay"), move.get("run_at"))) is not None:
        due = from_now(literal(delay, Double))
    elif run_at := move.get("run_at"):
        due = literal(within_range(run_at), c.run_at.type)
    # A job that stays due in its lane keeps its place. Any other goes no further forward than a new
    # job would, because workers don't look often behind the place that they have reached.
    stays = (c.run_at <= NOW) & (due <= NOW) & ~changes_lane
    values[c.run_at] = as_subquery(case((stays, c.run_at), else_=func.greatest(due, NOW)))
    if jobs := c.as_jobs:
        # Jobs that are not due yet share one lane.
        values[jobs.lane_label] = case(
            (as_subquery(due > NOW), constant("")), else_=jobs.lane_label
        )
    return update_queue(c, values).where(one_of(c.status, ["pending", "waiting"]))


def _lane_values(c: QueueColumns, move: Move) -> Values:
    values: Values = {}
    if (priority := move.get("priority")) is not None:
        values[c.priority] = literal(check.priority(priority), c.priority.type)
    if (queue := move.get("queue")) is not None:
        if c.as_jobs is None:
            raise ArgumentError(
                f"The rows of {c.table.name} have no named queues: leave out queue, or use priority"
            )
        values[c.as_jobs.queue] = literal(check.name(queue, "queue"), c.as_jobs.queue.type)
    return values
