"""The worker's own statements, put together from the shared claim and finish."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from sqlalchemy import (
    ColumnElement,
    Double,
    Executable,
    Integer,
    Text,
    Update,
    bindparam,
    case,
    exists,
    false,
    func,
    null,
    or_,
    select,
    true,
    union_all,
)
from sqlalchemy.sql.selectable import TableValuedAlias

from sqla_queue.db import registry
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    epoch,
    from_now,
    has_status,
    one_of,
    queue_in,
    update_queue,
)
from sqla_queue.db.keys import key_types, keys_in
from sqla_queue.jobs import claim, finish
from sqla_queue.jobs.labels import Labelling, holds_one_task, is_limited
from sqla_queue.jobs.lanes import in_lane, is_open, lane_heads
from sqla_queue.jobs.signals import has_signals
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns

RELABEL_BATCH = 5_000


class Surveyed(NamedTuple):
    """A row of the survey. If no lane has jobs there is still one row, whose `due` is None."""

    now: float
    has_signals: bool
    due: float
    task: str
    limit_key: str | None
    is_mislabelled: bool
    lane_id: int
    queue: str
    priority: int
    key: Key

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> Self:
        width = len(cls._fields) - 1
        return cls._make((*row[:width], tuple(row[width:])))


class WorkStatements:
    """The statements of one worker on one queue, limited to its tasks and its queue names."""

    def __init__(
        self,
        c: QueueColumns,
        max_attempts: Mapping[str, int],
        queues: Sequence[str],
        labelling: Labelling | None,
    ) -> None:
        self._c = c
        self._max_attempts = max_attempts
        self._queues = queues
        self._labelling = labelling or None
        # Tasks that this worker doesn't know are left for one that does.
        self._ours = [one_of(c.task, max_attempts)] if isinstance(c, JobColumns) else []

    @cached_property
    def survey(self) -> AnySelect:
        """The database's time, whether signals wait, and the first job of each open lane."""
        c, labelling = self._c, self._labelling
        # A lane that belongs to somebody else's task is not searched for jobs of ours.
        may_be_ours = or_(~holds_one_task(c), *self._ours) if isinstance(c, JobColumns) else true()
        heads = lane_heads(c, may_be_ours.label("may_be_ours"))
        ours = select(heads).where(heads.c.may_be_ours, *self._in_our_queues(heads))
        ours = ours.where(is_open(c, heads))
        lanes = ours.subquery("_lanes")
        is_mislabelled = (
            labelling.expression() != labelling.columns.lane_label if labelling else false()
        )
        first = (
            in_lane(c, lanes, self._ours)
            .add_columns(
                epoch(c.run_at).label("due"),
                self._task().label("task"),
                (labelling.limit_key() if labelling else null()).label("limit_key"),
                is_mislabelled.label("is_stray"),
            )
            .limit(constant(1))
            .lateral("_first_ours")
        )
        signals = has_signals(c)
        state = select(epoch(NOW).label("now"), signals.label("has_signals")).subquery("_state")
        return select(
            state,
            *(first.c[name] for name in ("due", "task", "limit_key", "is_stray")),
            lanes.c.lane_id,
            queue_in(c, lanes).label("queue"),
            lanes.c[c.priority.name].label("priority"),
            *keys_in(c, first),
        ).select_from(state.outerjoin(lanes.join(first, true()), true()))

    @cached_property
    def claim(self) -> Update:
        """Claim from the given lanes. Rows come as they were picked: lane by lane, oldest first."""
        c, where = self._c, list(self._ours)
        if self._labelling:
            where.append(self._labelling.expression() == self._labelling.columns.lane_label)
        picked = claim.pick(c, self._lanes, where, bindparam("claim_limit", type_=Integer))
        caps = [(self._task() == constant(t), constant(n)) for t, n in self._max_attempts.items()]
        values = claim.lease_values(
            c,
            seconds=bindparam("lease_seconds", type_=Double),
            claimed_by=bindparam("worker_name", type_=Text),
            max_attempts=case(*caps),
            isolated=False,
        )
        described = claim.described(c, self._task())
        return claim.lease(c, picked, values).returning(picked.c.position, *described)

    @cached_property
    def complete_and_claim(self) -> Executable:
        """Both in one round trip and one commit. A last row starts with the number finished."""
        done, claimed = finish.completing(self._c), self.claim.cte("_claimed")
        padding = [null()] * (len(claimed.c) - 1)
        tally = select(func.count(), *padding).select_from(done.rows)
        return union_all(select(claimed), tally).add_cte(*done.writes)

    @cached_property
    def relabel(self) -> Update:
        """Move the first due jobs of the given lanes to the lanes that they belong in."""
        assert self._labelling
        c, label = self._labelling.columns, self._labelling.expression()
        mislabelled = claim.pick(
            c,
            self._lanes,
            [*self._ours, label != c.lane_label],
            constant(RELABEL_BATCH),
            despite_duplicates=True,
        )
        return update_queue(c, {c.lane_label: label}).where(claim.is_picked(c, mislabelled))

    @cached_property
    def free_unique_keys(self) -> Update:
        """Mark the first jobs of the given lanes as started, which frees their unique keys.

        Enqueueing a duplicate locks the pending job until that transaction ends, and claims skip
        locked jobs. If such transactions kept overlapping, the job would never be claimed.
        """
        c = self._c
        assert isinstance(c, JobColumns)
        first = claim.pick(c, self._lanes, [], constant(100), despite_duplicates=True)
        holds_key = (c.unique_key.is_not(None), c.started_at.is_(None))
        return update_queue(c, {c.started_at: NOW}).where(claim.is_picked(c, first), *holds_key)

    @cached_property
    def running(self) -> AnySelect:
        """How many jobs run under each limit."""
        assert self._labelling
        c, limit_key = self._labelling.columns, self._labelling.limit_key().label("limit_key")
        jobs = select(c.task, limit_key).where(has_status(c, "processing"), is_limited(c))
        limited = jobs.where(one_of(c.task, self._labelling.own_lanes)).subquery("_limited")
        return select(limited, func.count()).group_by(*limited.c)

    @cached_property
    def held_by_silent_worker(self) -> AnySelect:
        """Whether jobs of ours are held by a worker that has been `silent_for` seconds."""
        c, entry = self._c, self._c.registry.c
        silent = select(entry.name).where(
            entry.kind == constant(registry.Kind.WORKER),
            entry.updated_at < from_now(-bindparam("silent_for", type_=Double)),
        )
        held = (has_status(c, "processing"), c.claimed_by.in_(silent), *self._ours)
        return select(exists().where(*held, *self._in_our_queues(c.table)))

    @cached_property
    def _lanes(self) -> TableValuedAlias:
        c = self._c
        place = {"lane_id": c.lane_id.type, "due": Double(), **key_types(c)}
        return unnest("lanes", {**place, "queue": Text(), "take": Integer()})

    def _task(self) -> ColumnElement[str]:
        """A row queue has one handler, which stands in for the task."""
        c = self._c
        return c.task if isinstance(c, JobColumns) else constant(next(iter(self._max_attempts)))

    def _in_our_queues(self, source: Any) -> list[Condition]:
        if not self._queues or not isinstance(self._c, JobColumns):
            return []
        return [one_of(source.c.queue, self._queues)]
