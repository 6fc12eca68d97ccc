"""Dependencies: a job enqueued with `after=` waits until its parents are done.

The dependencies table has a row for each child and parent, and the child counts `parents_left`. A
parent with children is marked `watched`, so that its end leaves a signal (see `signals.py`). Acting
on that signal counts the children down, or makes them dead if the parent ended in any other way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Insert,
    Update,
    and_,
    bindparam,
    case,
    false,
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
from sqla_queue.db.chains import Chain, FollowUp
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import NOW, AnySelect, Condition, constant, update_queue
from sqla_queue.db.keys import looks_up
from sqla_queue.db.precompiled import fetch
from sqla_queue.jobs import stored_results
from sqla_queue.jobs.retry import failure_values
from sqla_queue.schema.columns import JobColumns, per_model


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


class Link(NamedTuple):
    """A job that has to be written on account of a parent: its child, or the parent itself."""

    parent: int
    job: int
    is_ours: bool
    """Whether this transaction has the job locked. If not, somebody else has."""
    is_done: bool
    """Whether the parent is done."""
    is_large: bool
    """Whether the parent's result is too large to copy."""
    is_in_step: bool
    """Whether the job waits in a step, as for `ctx.run()`, and so may have to be woken."""


def lock_unwatched(connection: Connection, c: JobColumns, parents: list[int]) -> list[int]:
    """Lock those of `parents` that are not `watched`, unless somebody else has them locked."""
    return [row[0] for row in fetch(connection, _lock_unwatched(c), {"signalled_id": parents})]


@per_model
def _lock_unwatched(c: JobColumns) -> AnySelect:
    unwatched = select(c.id).where(looks_up(c.id, _signalled().c.id), ~c.watched)
    return unwatched.with_for_update(of=c.table, key_share=True, skip_locked=True)


def watch(connection: Connection, c: JobColumns, parents: list[int]) -> None:
    connection.execute(_watch(c), {"signalled_id": parents})


@per_model
def _watch(c: JobColumns) -> Update:
    return update_queue(c, {c.watched: true()}).where(looks_up(c.id, _signalled().c.id))


def links(
    connection: Connection, c: JobColumns, parents: list[int], most: int | None
) -> list[Link]:
    """Lock the children that have yet to learn how one of `parents` ended. Never waits.

    A parent that is still not `watched` is listed too, as a job that could not be locked.
    """
    parameters = {"signalled_id": parents, "most_children": most}
    return list(map(Link._make, fetch(connection, _links(c), parameters)))


@per_model
def _links(c: JobColumns) -> Executable:
    outcomes, edge, child = _parent_outcomes(c), c.dependencies.c, c.table.alias("child")
    is_child = looks_up(child.c.id, edge.child_id)
    # A child that died of this parent has nothing to learn, until it is retried.
    is_news = or_(edge.state != outcomes.c.status, child.c.status == constant("waiting"))
    untold = (
        select(edge.child_id, edge.step)
        .join_from(c.dependencies, child, is_child)
        .where(*_is_unsettled(c, outcomes), is_news)
        .offset(constant(0))
        .correlate(outcomes)
        .lateral("_untold")
    )
    locked = (
        select(c.id)
        .where(looks_up(c.id, untold.c.child_id))
        .with_for_update(of=c.table, key_share=True, skip_locked=True)
        .correlate(untold)
        .lateral("_locked")
    )
    is_done = outcomes.c.status == constant("done")
    is_large = stored_results.is_large(outcomes.c.result).is_(true())
    children = (
        select(outcomes.c.id, untold.c.child_id, locked.c.id.is_not(None), is_done, is_large)
        .add_columns(untold.c.step.is_not(None))
        .join_from(outcomes, untold, true())
        .outerjoin(locked, true())
        .limit(bindparam("most_children", type_=BigInteger))
    )
    unwatched = select(outcomes.c.id, outcomes.c.id.label("job"), *[false()] * 4)
    # PostgreSQL allows no row locks directly in a UNION.
    return union_all(select(children.cte("_locking")), unwatched.where(~outcomes.c.watched))


def update_children(
    connection: Connection, c: JobColumns, parents: list[int], children: list[int]
) -> list[int]:
    """Count down, release or fail children that `links()` has locked. Return those that died."""
    parameters = {"signalled_id": parents, "children_id": children}
    return [row[0] for row in _update_children(c).execute(connection, parameters)]


@per_model
def _update_children(c: JobColumns) -> Chain:
    children = _children(c, _parent_outcomes(c))
    # Two kinds of child need a signal of their own: a dead one, whose children must die too, and
    # one that now waits only for its serial key.
    follow_up = select(children.c.id, children.c.serial_key).where(
        or_(
            children.c.status == constant("dead"),
            and_(children.c.serial_key.is_not(None), children.c.parents_left == constant(0)),
        )
    )
    signalled = FollowUp("_followed_up", insert(c.signals), ["job_id", "serial_key"], follow_up)
    died = select(children.c.id).where(children.c.finished_at == NOW)
    return Chain(died, signalled)


def _signalled() -> TableValuedAlias:
    return unnest("signalled", {"id": BigInteger()})


def _parent_outcomes(c: JobColumns) -> CTE:
    """What became of each signalled job, with its result unless that is stored for its children."""
    signalled, live = _signalled(), c.table.alias("live")
    stored = (
        stored_results.of_parent(c, signalled.c.id)
        .with_only_columns(constant("done").label("status"))
        .where(live.c.id.is_(None))
        .correlate(signalled, live)
        .lateral("_stored")
    )
    past = (
        select(c.history.c.status, c.history.c.result)
        .where(c.history.c.id == signalled.c.id, live.c.id.is_(None), stored.c.status.is_(None))
        .limit(constant(1))
        .lateral("_past")
    )
    status = func.coalesce(live.c.status, stored.c.status, past.c.status, constant("gone"))
    return (
        select(
            signalled.c.id,
            live.c.id.is_not(None).label("is_live"),
            live.c.watched,
            status.label("status"),
            past.c.result,
        )
        .outerjoin_from(signalled, live, looks_up(live.c.id, signalled.c.id))
        .outerjoin(stored, true())
        .outerjoin(past, true())
        .cte("_outcomes")
        .prefix_with("MATERIALIZED")
    )


def _is_unsettled(c: JobColumns, outcomes: CTE) -> tuple[Condition, ...]:
    """Matches the dependencies on parents that have ended, unless they count as done already."""
    edge = c.dependencies.c
    has_ended = or_(~outcomes.c.is_live, outcomes.c.status == constant("dead"))
    return looks_up(edge.parent_id, outcomes.c.id), edge.state != constant("done"), has_ended


def _children(c: JobColumns, outcomes: CTE) -> CTE:
    edge, locked = c.dependencies.c, unnest("children", {"id": BigInteger()})
    edges = (
        update(c.dependencies)
        .values(state=outcomes.c.status, result=outcomes.c.result)
        # `IS true` makes this a lookup in a hash table, where a join could be a nested loop.
        .where(*_is_unsettled(c, outcomes), edge.child_id.in_(select(locked.c.id)).is_(true()))
        .returning(edge.child_id, edge.parent_id, edge.state, edge.step)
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
        .where(edges.c.step.is_(None))
        .group_by(edges.c.child_id)
        .subquery("_tally")
    )
    waits, left = c.status == constant("waiting"), c.parents_left - tally.c.done
    dies = and_(waits, tally.c.reason.is_not(None))
    is_free = and_(waits, left == constant(0), c.serial_key.is_(None))
    values = failure_values(c, case((dies, tally.c.reason)), null()) | {
        c.parents_left: left,
        c.status: case((dies, constant("dead")), (is_free, constant("pending")), else_=c.status),
        c.run_at: case((is_free, func.greatest(c.run_at, as_subquery(NOW))), else_=c.run_at),
        c.finished_at: case((dies, as_subquery(NOW)), else_=c.finished_at),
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
    stored = stored_results.of_parent(c, edge.parent_id).scalar_subquery()
    result = func.coalesce(edge.result, stored).label("result")
    edges = select(edge.parent_id, result).where(edge.child_id == job_id, edge.step.is_(None))
    return {row.parent_id: row.result for row in connection.execute(edges.order_by(edge.parent_id))}
