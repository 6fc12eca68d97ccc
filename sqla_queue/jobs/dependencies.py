"""Dependencies: a job enqueued with `after=` waits until its parents are done.

The dependencies table has a row for each child and parent, and the child counts `parents_left`. A
parent with children is marked `watched`, so that its end leaves a signal (see `signals.py`). Acting
on that signal counts the children down, or makes them dead if the parent ended in any other way.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Insert,
    Update,
    and_,
    case,
    exists,
    func,
    insert,
    null,
    or_,
    select,
    true,
    union_all,
    update,
)
from sqlalchemy.sql.selectable import CTE, TableValuedAlias

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, constant, update_queue
from sqla_queue.db.keys import looks_up
from sqla_queue.jobs.failure_log import log_deaths
from sqla_queue.jobs.retry import failure_values
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.status import Status


def waiting_for(parents: Sequence[int]) -> dict[str, Any]:
    """The column values of a new job that has these parents."""
    return {"status": "waiting", "parents_left": len(parents)} if parents else {}


def add(
    connection: Connection, c: JobColumns, children: Sequence[int], parents: Sequence[int]
) -> None:
    """Record that each of `children` waits for each of `parents`."""
    connection.execute(_insert_dependencies(c), {"children_id": children, "parents_id": parents})


@per_model
def _insert_dependencies(c: JobColumns) -> Insert:
    children, parents = (unnest(name, {"id": BigInteger()}) for name in ("children", "parents"))
    edges = select(children.c.id, parents.c.id).join_from(children, parents, true())
    return insert(c.dependencies).from_select(["child_id", "parent_id"], edges)


def update_children(connection: Connection, c: JobColumns, parents: set[int]) -> set[int]:
    """Release or fail the children of those `parents` that have ended, and watch the rest.

    Returns the jobs for which it left new signals, among them parents that were locked.
    """
    parameters = {"signalled_id": sorted(parents)}
    connection.execute(_watch(c), parameters)
    signalled = connection.execute(_update_children(c), parameters).all()
    log_deaths(connection, c, {(job_id,): Status.DEAD for job_id, died in signalled if died})
    return {job_id for job_id, _ in signalled}


@per_model
def _watch(c: JobColumns) -> Update:
    """Mark the signalled jobs as `watched`, except for those that somebody has locked."""
    unwatched = (
        select(c.id)
        .where(looks_up(c.id, _signalled().c.id), ~c.watched)
        .with_for_update(of=c.table, key_share=True, skip_locked=True)
        .cte("_unwatched")
    )
    return update_queue(c, {c.watched: true()}).where(looks_up(c.id, unwatched.c.id))


@per_model
def _update_children(c: JobColumns) -> Executable:
    """Apply the outcomes of the signalled jobs to their children, and return new signals.

    With each signal comes whether its job has just died.
    """
    outcomes = _parent_outcomes(c)
    children = _children(c, outcomes)
    # Two kinds of child need a signal of their own: a dead one, whose children must die too, and
    # one that now waits only for its serial key.
    follow_up = select(children.c.id, children.c.serial_key).where(
        or_(
            children.c.status == constant("dead"),
            and_(children.c.serial_key.is_not(None), children.c.parents_left == constant(0)),
        )
    )
    unwatched = select(outcomes.c.id, null()).where(~outcomes.c.watched)
    died = select(children.c.id).where(children.c.finished_at == NOW)
    return (
        insert(c.signals)
        .from_select(["job_id", "serial_key"], union_all(follow_up, unwatched))
        .returning(c.signals.c.job_id, c.signals.c.job_id.in_(died))
    )


def _signalled() -> TableValuedAlias:
    return unnest("signalled", {"id": BigInteger()})


def _parent_outcomes(c: JobColumns) -> CTE:
    """What became of each signalled job. History is asked only about those that have children."""
    signalled, live = _signalled(), c.table.alias("live")
    has_children = exists().where(looks_up(c.dependencies.c.parent_id, signalled.c.id))
    past = (
        select(c.history.c.status, c.history.c.result)
        .where(c.history.c.id == signalled.c.id, live.c.id.is_(None))
        .where(has_children.correlate(signalled))
        .limit(constant(1))
        .lateral("_past")
    )
    return (
        select(
            signalled.c.id,
            live.c.id.is_not(None).label("is_live"),
            live.c.watched,
            func.coalesce(live.c.status, past.c.status, constant("gone")).label("status"),
            past.c.result,
        )
        .outerjoin_from(signalled, live, looks_up(live.c.id, signalled.c.id))
        .outerjoin(past, true())
        .cte("_fates")
    )


def _children(c: JobColumns, outcomes: CTE) -> CTE:
    edge = c.dependencies.c
    edges = (
        update(c.dependencies)
        .values(state=outcomes.c.status, result=outcomes.c.result)
        .where(looks_up(edge.parent_id, outcomes.c.id), edge.state != constant("done"))
        .where(or_(~outcomes.c.is_live, outcomes.c.status == constant("dead")))
        .returning(edge.child_id, edge.parent_id, edge.state)
        .cte("_settled")
    )
    is_done = edges.c.state == constant("done")
    reason = func.concat(
        constant("Its parent, job "), edges.c.parent_id, constant(", is "), edges.c.state
    )
    tally = (
        select(
            edges.c.child_id,
            func.count().filter(is_done).label("done"),
            func.min(reason).filter(~is_done).label("reason"),
        )
        .group_by(edges.c.child_id)
        .subquery("_tally")
    )
    waits, left = c.status == constant("waiting"), c.parents_left - tally.c.done
    dies = and_(waits, tally.c.reason.is_not(None))
    is_free = and_(waits, left == constant(0), c.serial_key.is_(None))
    values = failure_values(c, case((dies, tally.c.reason)), null()) | {
        c.parents_left: left,
        c.status: case((dies, constant("dead")), (is_free, constant("pending")), else_=c.status),
        c.run_at: case((is_free, func.greatest(c.run_at, NOW)), else_=c.run_at),
        c.finished_at: case((dies, NOW), else_=c.finished_at),
        c.unique_key: case((dies, null()), else_=c.unique_key),
    }
    return (
        update_queue(c, values)
        .where(looks_up(c.id, tally.c.child_id))
        .returning(c.id, c.serial_key, c.status, c.parents_left, c.finished_at)
        .cte("_children")
    )


def parent_results(connection: Connection, c: JobColumns, job_id: int) -> dict[int, Any]:
    edge = c.dependencies.c
    edges = select(edge.parent_id, edge.result).where(edge.child_id == job_id)
    return {row.parent_id: row.result for row in connection.execute(edges.order_by(edge.parent_id))}
