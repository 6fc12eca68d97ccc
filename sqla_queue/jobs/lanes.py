"""Finding the lanes that hold pending rows.

A lane is a run of the claim index: one queue, one priority and, under flow control, one tenant or
limit. Within it rows stand in order of due time. So a claim reads only rows that it can take, and
whatever is future, paused, over its limit or in another queue is skipped a lane at a time.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    CTE,
    BigInteger,
    ColumnElement,
    Double,
    Integer,
    Subquery,
    and_,
    bindparam,
    cast,
    false,
    func,
    or_,
    select,
    true,
    tuple_,
    union_all,
)
from sqlalchemy.sql.selectable import FromClause

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, AnySelect, Condition, constant, has_status
from sqla_queue.db.keys import keys_in, labelled_keys, looks_up
from sqla_queue.internals.expressions import system_column
from sqla_queue.jobs.pause import is_paused
from sqla_queue.jobs.routing import priority_in, seen_as_defaults
from sqla_queue.schema.columns import JobColumns, QueueColumns


def lane_heads(
    c: QueueColumns, *more: ColumnElement[Any], after: ColumnElement[int] | None = None
) -> CTE:
    """The first row of every lane, or of those `after` one, found with one index descent each."""
    first = first_row(c, *more)
    start = first if after is None else first.where(c.lane_id > after)
    found = select(start.subquery("_first_head")).cte("_heads", recursive=True)
    return found.union_all(_for_each(found, first.where(c.lane_id > found.c.lane_id)))


def leading_heads(c: JobColumns, where: Sequence[Condition], count: int) -> CTE:
    """The heads of the highest priorities, down to where `count` lanes have had a row to claim."""

    def counted(head: FromClause, before: ColumnElement[int]) -> ColumnElement[int]:
        has_row = (
            due_in_lane(c, head, seen_as_defaults(c, head, where)).exists()
            if where
            else head.c.run_at <= NOW
        )
        return (before + cast(has_row & is_open(c, head), Integer)).label("with_rows")

    first = first_row(c).subquery("_first_leading")
    found = select(first, counted(first, constant(0))).cte("_leading", recursive=True)
    head = first_row(c).where(c.lane_id > found.c.lane_id).correlate(found).lateral("_following")
    is_needed = or_(found.c.with_rows < constant(count), priority_in(head) == priority_in(found))
    following = select(head, counted(head, found.c.with_rows)).select_from(found.join(head, true()))
    return found.union_all(following.where(is_needed))


def priorities(c: QueueColumns) -> CTE:
    """The lanes of a queue of rows, which are its priorities, highest first."""
    highest = (
        select(c.lane_id.label("lane_id"))
        .where(has_status(c, "pending"))
        .order_by(c.lane_id.desc())
        .limit(constant(1))
    )
    found = select(highest.subquery("_highest")).cte("_priorities", recursive=True)
    return found.union_all(_for_each(found, highest.where(c.lane_id < found.c.lane_id)))


def heads_from_marks(
    c: QueueColumns, until: ColumnElement[Any], *more: ColumnElement[Any]
) -> Subquery:
    """Like `lane_heads()`, but passing over what was due before a given time.

    Known lanes come with a time each, and are entered there. The gaps between them share one time.
    See `worker/marks.py`.
    """
    first = first_row(c, *more)
    marks = unnest("marks", {"lane_id": BigInteger(), "due": Double()})
    known = first.where(
        c.lane_id == marks.c.lane_id, c.run_at.between(func.to_timestamp(marks.c.due), until)
    )
    gaps = unnest("gaps", {"low": BigInteger(), "high": BigInteger()})
    in_gap = first.where(c.run_at >= func.to_timestamp(bindparam("gaps_due", type_=Double)))
    found = _for_each(gaps, in_gap.where(c.lane_id.between(gaps.c.low, gaps.c.high)))
    others = found.add_columns(gaps.c.high).cte("_other_heads", recursive=True)
    following = in_gap.where(c.lane_id > others.c.lane_id, c.lane_id <= others.c.high)
    others = others.union_all(_for_each(others, following).add_columns(others.c.high))
    heads = select(*(column for column in others.c if column.name != "high"))
    return union_all(_for_each(marks, known), heads).subquery("_heads")


def first_row(c: QueueColumns, *more: ColumnElement[Any]) -> AnySelect:
    return (
        select(c.lane_id.label("lane_id"), *c.lane_columns, c.run_at.label("run_at"))
        .add_columns(*labelled_keys(c), *more)
        .where(has_status(c, "pending"))
        .order_by(c.lane_id, c.run_at, *c.keys)
        .limit(constant(1))
    )


def _for_each(source: FromClause, rows: AnySelect) -> AnySelect:
    """Select `rows` once for each row of `source`, to which they refer."""
    each = rows.correlate(source).lateral()
    return select(each).select_from(source.join(each, true()))


def in_lane(c: QueueColumns, lanes: FromClause, where: Sequence[Condition]) -> AnySelect:
    """The pending rows of a lane, oldest first, from the due time and key that `lanes` may give.

    Starting there passes over the index entries of finished rows that vacuum has yet to remove.
    """
    rows = (
        select(*labelled_keys(c))
        # Selecting from the mapper adds a subclass's join and a session's loader criteria.
        .select_from(c.mapper)
        .where(has_status(c, "pending"), same_lane(c, lanes), *where)
        .order_by(c.run_at, *c.keys)
        .correlate(lanes)
    )
    start = func.to_timestamp(lanes.c.due) if "due" in lanes.c else lanes.c.get("run_at")
    if start is None:
        return rows
    return rows.where(tuple_(c.run_at, *c.keys) >= tuple_(start, *keys_in(c, lanes)))


def due_in_lane(c: QueueColumns, lanes: FromClause, where: Sequence[Condition]) -> AnySelect:
    return in_lane(c, lanes, where).where(c.run_at <= NOW)


def same_lane(c: QueueColumns, lanes: FromClause) -> Condition:
    """Matches the rows of the lane in `lanes`.

    The lane's id finds them in the index. Comparing the columns too lets the planner skip a whole
    lane that a filter on those columns rules out.
    """
    named = (column == lanes.c[column.name] for column in c.lane_columns if column.name in lanes.c)
    return and_(c.lane_id == lanes.c.lane_id, *named)


def is_unlocked(c: QueueColumns) -> Condition:
    """Whether a claim could lock the row now.

    Trying the lock makes a transaction write, so it is tried only if somebody other than the row's
    own writer has locked it before.
    """
    locker, writer = system_column(c.table, "xmax"), system_column(c.table, "xmin")
    probe = c.table.alias("_probe")
    same_key = (looks_up(probe.c[key.key], key) for key in c.keys)
    locks = select(true()).where(*same_key).correlate(c.table).with_for_update(skip_locked=True)
    return or_(locker == constant(0), locker == writer, locks.exists())


def is_open(c: QueueColumns, lanes: FromClause) -> Condition:
    """Whether a lane's queue is not paused."""
    # `IS false` is used because the planner turns NOT EXISTS into a join, and might then lock the
    # rows of a paused lane before it checks for the pause.
    return is_paused(c, c.queue_in(lanes)).is_(false())
