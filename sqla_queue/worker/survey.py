"""The survey: the query that finds the first job that a worker could claim in each lane."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from sqlalchemy import ColumnElement, FromClause, case, false, func, null, or_, select, true

from sqla_queue.db.expressions import NOW, AnySelect, Condition, constant, epoch, from_now
from sqla_queue.db.keys import keys_in
from sqla_queue.jobs.labels import Labelling, holds_one_task
from sqla_queue.jobs.lanes import heads_from_marks, in_lane, is_open, is_unlocked
from sqla_queue.jobs.relabelling import is_mislabelled
from sqla_queue.jobs.routing import is_unrouted
from sqla_queue.jobs.signals import has_signals
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns
from sqla_queue.worker.late_commits import OPEN_TRANSACTIONS
from sqla_queue.worker.pacing import LAST_POLL

# The next poll comes in time for any job that is due later than this.
_HORIZON = from_now(constant(2 * round(LAST_POLL)))
_MOST_LOCKED = 100


class Surveyed(NamedTuple):
    """A row of the survey: one lane. Without lanes, one row comes with `lane_id` None."""

    now: float
    has_signals: bool
    open_transactions: str
    lane_id: int
    queue: str
    priority: int
    mark: float
    """Where the next survey resumes. See `marks.py`."""
    locked_unique_jobs: list[int] | None
    due: float
    """With the fields below, the lane's first job. None if it has none for this worker."""
    task: str
    limit_key: str | None
    label: str | None
    """What the label is made from that the job has, or should have."""
    is_mislabelled: bool
    """The job belongs in another lane, and has to be moved there before it is claimed."""
    key: Key

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> Self:
        width = len(cls._fields) - 1
        return cls._make((*row[:width], tuple(row[width:])))


def survey(
    c: QueueColumns,
    task: ColumnElement[str],
    ours: Sequence[Condition],
    in_time: Sequence[Condition],
    in_our_queues: Callable[[FromClause], Sequence[Condition]],
    labelling: Labelling | None,
) -> AnySelect:
    """Select `Surveyed` rows, given `Marks.parameters()`. `ours` matches the worker's jobs."""
    # A lane that holds a single task, which this worker doesn't know, need not be searched.
    may_be_ours = or_(~holds_one_task(c.as_jobs), *ours) if c.as_jobs else true()
    heads = heads_from_marks(c, _HORIZON, may_be_ours.label("may_be_ours"))
    searched = case(
        (~heads.c.may_be_ours, false()),
        # A job that is yet to be routed may belong in any queue.
        *([(is_unrouted(heads), true())] if c.as_jobs else []),
        *((~each, false()) for each in in_our_queues(heads)),
        else_=is_open(c, heads),
    )
    lanes = select(heads, searched.label("is_searched")).offset(constant(0)).subquery("_lanes")
    # A locked job is passed over. If claims began at it, then for as long as its lock lasted they
    # would each walk all the jobs that had finished behind it.
    first = (
        in_lane(c, lanes, [lanes.c.is_searched, *ours, *in_time, c.run_at <= _HORIZON])
        .where(or_(c.run_at > NOW, is_unlocked(c)))
        .add_columns(
            epoch(c.run_at).label("due"),
            task.label("task"),
            (labelling.limit_key() if labelling else null()).label("limit_key"),
            (labelling.source() if labelling else null()).label("label"),
            (is_mislabelled(labelling) if labelling else false()).label("is_mislabelled"),
        )
        .limit(constant(1))
        .lateral("_first_ours")
    )
    state = select(
        epoch(NOW).label("now"),
        has_signals(c).label("has_signals"),
        OPEN_TRANSACTIONS.label("open_transactions"),
    ).subquery("_state")
    mark = case((lanes.c.is_searched, first.c.due), else_=epoch(lanes.c.run_at))
    locked = _locked_unique_jobs(c.as_jobs, lanes, first, ours) if c.as_jobs else null()
    return select(
        state,
        lanes.c.lane_id,
        (lanes.c.queue if c.as_jobs else c.queue_in(lanes)).label("queue"),
        lanes.c[c.priority.name].label("priority"),
        func.least(mark, state.c.now).label("mark"),
        locked.label("locked_unique_jobs"),
        *(first.c[name] for name in ("due", "task", "limit_key", "label", "is_mislabelled")),
        *keys_in(c, first),
    ).select_from(state.outerjoin(lanes.outerjoin(first, true()), true()))


def _locked_unique_jobs(
    c: JobColumns, lanes: FromClause, first: FromClause, ours: Sequence[Condition]
) -> ColumnElement[Any]:
    """The ids of the unique jobs that the search for a lane's `first` job passed over."""
    (head_id,), (first_id,) = keys_in(c, lanes), keys_in(c, first)
    passed = (
        in_lane(c, lanes, [*ours, c.unique_key.is_not(None), c.started_at.is_(None)])
        .where(c.run_at <= func.least(func.to_timestamp(first.c.due), NOW), ~is_unlocked(c))
        .correlate(first)
        .limit(constant(_MOST_LOCKED))
    )
    has_passed_any = lanes.c.is_searched & head_id.is_distinct_from(first_id)
    return case((has_passed_any, func.array(passed.scalar_subquery())))
