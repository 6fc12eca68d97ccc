"""The worker's own statements, put together from the shared claim and finish."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from sqlalchemy import (
    CTE,
    Double,
    Executable,
    Integer,
    Text,
    Update,
    bindparam,
    exists,
    func,
    null,
    select,
    union_all,
)
from sqlalchemy.sql.selectable import TableValuedAlias

from sqla_queue.db import registry
from sqla_queue.db.arrays import unnest
from sqla_queue.db.chains import Chain
from sqla_queue.db.expressions import (
    AnySelect,
    Condition,
    constant,
    from_now,
    has_status,
    one_of,
)
from sqla_queue.db.keys import is_not_among, key_parameters, key_types
from sqla_queue.handling.job import claimed_columns
from sqla_queue.jobs import claim, expiry, finish, limits, relabelling
from sqla_queue.jobs.labels import Labelling
from sqla_queue.jobs.lanes import is_unlocked
from sqla_queue.jobs.leases import is_expired
from sqla_queue.jobs.refused_claims import claims_of
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.fairness import Lane
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.survey import survey


class WorkStatements:
    """The statements of one worker on one queue, limited to its tasks and its queue names."""

    def __init__(
        self,
        c: QueueColumns,
        max_attempts: Mapping[str, int],
        queues: Sequence[str],
        labelling: Labelling | None,
        expiries: expiry.ByTask,
        *,
        passes_over: bool = False,
    ) -> None:
        self._another = partial(WorkStatements, c, max_attempts, queues, labelling, expiries)
        self._c = c
        self._max_attempts = max_attempts
        self.queues = queues
        self._labelling = labelling or None
        # Tasks that this worker doesn't know are left for one that does.
        self._ours = [one_of(c.as_jobs.task, max_attempts)] if c.as_jobs else []
        self._in_time = expiry.in_time(c, expiries)
        self._not_passed_over = [is_not_among(c, "passed_over")] if passes_over else []
        # A queue of rows has one handler, whose name stands in for the task.
        self._task = c.task_or(constant(next(iter(max_attempts), "")))

    def suiting(self, parameters: Mapping[str, Any]) -> "WorkStatements":
        """These statements, or those that pass over refused rows if the parameters name any."""
        return self._passing_over if "passed_over_key0" in parameters else self

    @cached_property
    def _passing_over(self) -> "WorkStatements":
        return self._another(passes_over=True)

    @cached_property
    def survey(self) -> AnySelect:
        return survey(
            self._c,
            self._task,
            self._ours,
            [*self._in_time, *self._not_passed_over],
            self._in_our_queues,
            self._labelling,
        )

    @cached_property
    def claim(self) -> Update:
        """Claim from the given lanes. Rows come as they were picked: lane by lane, oldest first."""
        columns = claimed_columns(self._c, self._task, self._picked)
        return self._lease(self._picked).returning(self._picked.c.position, *columns)

    @cached_property
    def to_claim(self) -> AnySelect:
        return claims_of(self._c, self._picked)

    @cached_property
    def claim_given(self) -> Update:
        return self._lease(claim.pick_given(self._c))

    @cached_property
    def complete_and_claim(self) -> Executable:
        """Finish some rows and claim others, in one round trip and one commit.

        The claimed rows are followed by one whose first column is the number finished.
        """
        done, claimed = finish.completing(self._c), self.claim.cte("_claimed")
        padding = [null()] * (len(claimed.c) - 1)
        tally = select(func.count(), *padding).select_from(done.rows)
        return Chain(union_all(select(claimed), tally), *done.writes).whole

    @cached_property
    def relabel(self) -> AnySelect:
        assert self._labelling
        return relabelling.relabel(self._labelling, self._mislabelled)

    @cached_property
    def to_relabel(self) -> AnySelect:
        return claims_of(self._c, self._mislabelled)

    @cached_property
    def relabel_given(self) -> AnySelect:
        assert self._labelling
        return relabelling.relabel(self._labelling, claim.pick_given(self._c))

    @cached_property
    def running(self) -> AnySelect:
        assert self._labelling
        return limits.count_running(self._labelling)

    @cached_property
    def held_by_silent_worker(self) -> AnySelect:
        """Whether jobs that we could run are held by a worker silent for `silent_for` seconds."""
        c, entry = self._c, self._c.registry.c
        silent = select(entry.name).where(
            entry.kind == constant(registry.Kind.WORKER),
            entry.updated_at < from_now(-bindparam("silent_for", type_=Double)),
        )
        held = (has_status(c, "processing"), c.claimed_by.in_(silent), *self._ours)
        # An expired job that somebody has locked cannot be taken back until they let go of it.
        may_come_free = ~is_expired(c) | is_unlocked(c)
        return select(
            exists().where(
                *held, may_come_free, is_not_among(c, "passed_over"), *self._in_our_queues(c.table)
            )
        )

    @cached_property
    def _picked(self) -> CTE:
        where = [*self._ours, *self._in_time, *self._not_passed_over]
        if self._labelling:
            where.append(self._labelling.source() == self._lanes.c.label)
        limit, size = (bindparam(name, type_=Integer) for name in ("claim_limit", "claim_bytes"))
        return claim.pick(self._c, self._lanes, where, limit, most_bytes=size)

    @cached_property
    def _mislabelled(self) -> CTE:
        assert self._labelling
        where = [*self._ours, *self._not_passed_over]
        return relabelling.pick_mislabelled(self._labelling, self._lanes, where)

    def _lease(self, picked: CTE) -> Update:
        leased = claim.lease(self._c, picked, claim.by_task(self._task, self._max_attempts))
        return leased.values(self._labelling.on_claim()) if self._labelling else leased

    @cached_property
    def _lanes(self) -> TableValuedAlias:
        c = self._c
        place = {"lane_id": c.lane_id.type, "due": Double(), **key_types(c)}
        return unnest("lanes", {**place, "queue": Text(), "label": Text(), "take": Integer()})

    def _in_our_queues(self, source: Any) -> list[Condition]:
        if not self.queues or self._c.as_jobs is None:
            return []
        return [one_of(source.c.queue, self.queues)]


def lane_parameters(
    c: QueueColumns, lanes: list[Lane], *, take: int | None = None
) -> dict[str, Any]:
    """The parameters of a statement on these lanes. `take` overrides each lane's own."""
    parameters = key_parameters("lanes", c, [lane.key for lane in lanes])
    parameters["lanes_lane_id"] = [lane.id for lane in lanes]
    parameters["lanes_queue"] = [lane.queue for lane in lanes]
    parameters["lanes_label"] = [lane.label for lane in lanes]
    parameters["lanes_due"] = [lane.due for lane in lanes]
    parameters["lanes_take"] = [take or lane.take for lane in lanes]
    return parameters


def claim_parameters(
    c: QueueColumns, lanes: list[Lane], limit: int, token: int, settings: WorkerSettings
) -> dict[str, Any]:
    """The parameters of `WorkStatements.claim`."""
    parameters = lane_parameters(c, lanes)
    parameters["claim_limit"] = limit
    return parameters | claim.lease_parameters(settings.lease, settings.name, token)
