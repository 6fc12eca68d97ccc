"""Finding the lanes that hold pending rows.

A lane is a run of the claim index: one queue, one priority and, under flow control, one tenant or
limit. Within it rows stand in order of due time. So a claim reads only rows that it can take, and
whatever is future, paused, over its limit or in another queue is skipped a lane at a time.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import CTE, ColumnElement, and_, false, func, select, true, tuple_
from sqlalchemy.sql.selectable import FromClause

from sqla_queue.db.expressions import NOW, AnySelect, Condition, constant, has_status
from sqla_queue.db.keys import keys_in, labelled_keys
from sqla_queue.jobs.pause import is_paused
from sqla_queue.schema.columns import QueueColumns


def lane_heads(c: QueueColumns, *more: ColumnElement[Any]) -> CTE:
    """The first row of every lane, found with one index descent each."""
    first = (
        select(c.lane_id.label("lane_id"), *c.lane_columns, c.run_at.label("run_at"))
        .add_columns(*labelled_keys(c), *more)
        .where(has_status(c, "pending"))
        .order_by(c.lane_id, c.run_at, *c.keys)
        .limit(constant(1))
    )
    found = select(first.subquery("_first_head")).cte("_heads", recursive=True)
    following = first.where(c.lane_id > found.c.lane_id).correlate(found).lateral("_next_head")
    return found.union_all(select(following).select_from(found.join(following, true())))


def in_lane(c: QueueColumns, lanes: FromClause, where: Sequence[Condition]) -> AnySelect:
    """The pending rows of a lane, oldest first, from the due time and key that `lanes` gives.

    Starting there passes over the index entries of finished rows that vacuum has yet to remove.
    """
    start = lanes.c.run_at if "run_at" in lanes.c else func.to_timestamp(lanes.c.due)
    return (
        select(*labelled_keys(c))
        # Selecting from the mapper adds a subclass's join and a session's loader criteria.
        .select_from(c.mapper)
        .where(has_status(c, "pending"), same_lane(c, lanes), *where)
        .where(tuple_(c.run_at, *c.keys) >= tuple_(start, *keys_in(c, lanes)))
        .order_by(c.run_at, *c.keys)
        .correlate(lanes)
    )


def due_in_lane(c: QueueColumns, lanes: FromClause, where: Sequence[Condition]) -> AnySelect:
    return in_lane(c, lanes, where).where(c.run_at <= NOW)


def same_lane(c: QueueColumns, lanes: FromClause) -> Condition:
    """Matches the rows of the lane in `lanes`.

    The lane's id finds them in the index. Comparing the columns too lets the planner skip a whole
    lane that a filter on those columns rules out.
    """
    named = (column == lanes.c[column.name] for column in c.lane_columns if column.name in lanes.c)
    return and_(c.lane_id == lanes.c.lane_id, *named)


def is_open(c: QueueColumns, lanes: FromClause) -> Condition:
    """Whether a lane's queue is not paused."""
    # `IS false` is used because the planner turns NOT EXISTS into a join, and might then lock the
    # rows of a paused lane before it checks for the pause.
    return is_paused(c, c.queue_in(lanes)).is_(false())
