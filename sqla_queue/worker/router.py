"""A worker's part in `jobs/routing.py`: moving the jobs that name no queue or no priority."""

from collections.abc import Sequence
from functools import cached_property, partial

from sqlalchemy import BigInteger, Connection, Double, Update, case, func, select, true

from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch, one_of, update_queue
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.db.narrowing import check_constraints_at_once
from sqla_queue.db.savepoints import savepoint
from sqla_queue.jobs.claim import pick_given
from sqla_queue.jobs.fencing import Claim, claim_parameters
from sqla_queue.jobs.lanes import in_lane
from sqla_queue.jobs.notify import announce_on
from sqla_queue.jobs.refusals import Refusals, bury
from sqla_queue.jobs.refused_claims import as_claims, claims_of
from sqla_queue.jobs.routing import Route, is_unrouted, routed
from sqla_queue.options import NO_PRIORITY, NO_QUEUE
from sqla_queue.schema.columns import DEFAULT_QUEUE, JobColumns
from sqla_queue.status import Status
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.survey import Surveyed

_BATCH = 5_000


def needs_routing(lane: Surveyed) -> bool:
    return lane.queue == NO_QUEUE or lane.priority == NO_PRIORITY


class Router:
    """`queues` are those that the worker serves, or none if it serves all."""

    def __init__(self, c: JobColumns, definition: QueueDefinition, queues: Sequence[str]) -> None:
        self._columns = c
        self._definition = definition
        self._queues = queues

    def route(
        self, connection: Connection, lanes: Sequence[Surveyed], refusals: Refusals[Claim]
    ) -> dict[int, float]:
        """Move a batch from each lane, and the refused jobs that are due another try.

        Returns the earliest due time in each new lane.
        """
        c, marks = self._columns, dict[int, float]()
        parameters = key_parameters("lanes", c, [lane.key for lane in lanes])
        parameters["lanes_lane_id"] = [lane.lane_id for lane in lanes]
        parameters["lanes_due"] = [lane.due for lane in lanes]
        found = as_claims(connection.execute(self._lock, parameters))
        jobs = [job for job in found if job not in refusals]
        if due := refusals.due():
            again = as_claims(connection.execute(self._lock_given, claim_parameters(c, due)))
            for gone in set(due).difference(again):
                refusals.forget(gone)
            jobs += again
        block = partial(savepoint, connection)

        def move(some: list[Claim]) -> int:
            with block():
                keys = key_parameters("rows", c, [job.key for job in some])
                moved = connection.execute(self._move, keys).all()
            for lane_id, due in moved:
                marks[lane_id] = min(due, marks.get(lane_id, due))
            return len(some)

        if jobs:
            check_constraints_at_once(connection)
            refusals.attempt(jobs, move, lambda each: bury(block, c, Status.PENDING, each))
            announce_on(connection, c)
        return marks

    def route_all(self, connection: Connection) -> None:
        """Move every job at once, whatever that costs."""
        if self._routes:
            connection.execute(self._move_all)

    @cached_property
    def _move_all(self) -> Update:
        c = self._columns
        ours = (one_of(c.task, self._routes), one_of(c.status, ["pending", "waiting"]))
        return update_queue(c, routed(c, self._routes)).where(is_unrouted(c.table), *ours)

    @cached_property
    def _routes(self) -> dict[str, Route]:
        definition = self._definition
        routes = dict.fromkeys(definition.handlers, Route(DEFAULT_QUEUE, 0))
        for task in definition.tasks.values():
            route = Route(task.queue, task._template.values["priority"])
            routes |= dict.fromkeys((task.name, *task._handler.aliases), route)
        # A hook's job takes after the dead job, which may have died before it was routed.
        hooks = definition.dead_hooks.hooks if definition.dead_hooks else ()
        return routes | {hook.name: routes[hook.tasks[0]] for hook in hooks if hook.tasks}

    @cached_property
    def _lock(self) -> AnySelect:
        c = self._columns
        lanes = unnest("lanes", {"lane_id": BigInteger(), "due": Double(), **key_types(c)})
        locked = (
            in_lane(c, lanes, [one_of(c.task, self._routes)])
            .add_columns(c.claim_token)
            .limit(constant(_BATCH))
            .with_for_update(of=c.table, key_share=True, skip_locked=True)
            .lateral("_locked")
        )
        return select(locked).select_from(lanes.join(locked, true()))

    @cached_property
    def _lock_given(self) -> AnySelect:
        return claims_of(self._columns, pick_given(self._columns))

    @cached_property
    def _move(self) -> AnySelect:
        c, labelling = self._columns, self._definition.labelling
        values = routed(c, self._routes)
        if labelling:
            values[c.lane_label] = as_subquery(
                case((c.run_at <= NOW, labelling.expression()), else_=c.lane_label)
            )
        if self._queues:
            # The workers of another queue don't look often behind the place that they have reached.
            is_ours = one_of(values[c.queue], self._queues)
            values[c.run_at] = case(
                (is_ours, c.run_at), else_=func.greatest(c.run_at, as_subquery(NOW))
            )
        moved = (
            update_queue(c, values)
            .where(same_row(c, unnest("rows", key_types(c))))
            .returning(c.lane_id.label("lane_id"), c.run_at)
            .cte("_moved")
        )
        return select(moved.c.lane_id, epoch(func.min(moved.c.run_at))).group_by(moved.c.lane_id)
