"""Letting waiting jobs into the claim index, when their serial key and their parents allow."""

from sqlalchemy import (
    BigInteger,
    Delete,
    Executable,
    Insert,
    Text,
    Update,
    and_,
    any_,
    case,
    delete,
    exists,
    func,
    insert,
    null,
    or_,
    select,
    true,
    update,
)
from sqlalchemy.sql.selectable import CTE

from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.sql.elements import NOW, constant, looks_up, still_has_status, unnest, update_queue
from sqla_queue.sql.requeue import failure_values
from sqla_queue.sql.typing import AnySelect

BATCH = 2_000


@per_model
def take_signals(c: JobColumns) -> Executable:
    signal = c.signals.c
    oldest = select(signal.id).order_by(signal.id).limit(constant(BATCH))
    any_dependencies = exists(select(c.dependencies.c.child_id))
    return (
        delete(c.signals)
        .where(signal.id == any_(func.array(oldest.correlate(None).scalar_subquery())))
        .returning(signal.job_id, signal.serial_key, any_dependencies.label("any_dependencies"))
    )


@per_model
def release_serial(c: JobColumns) -> Update:
    """Release the first job of each given key that has none active."""
    keys, line = unnest("keys", {"key": Text()}), c.table.alias("line")
    first = (
        select(line.c.id, line.c.status)
        .where(line.c.serial_key == keys.c.key, line.c.status != constant("dead"))
        .order_by(line.c.status, line.c.id)
        .limit(constant(1))
        .lateral("first_in_line")
    )
    firsts = select(first).select_from(keys.join(first, true())).subquery("firsts")
    values = {c.status: constant("pending"), c.run_at: func.greatest(c.run_at, NOW)}
    return update_queue(c, values).where(
        looks_up(c.id, firsts.c.id),
        firsts.c.status == constant("waiting"),
        still_has_status(c, "waiting"),
        func.coalesce(c.parents_left, constant(0)) == constant(0),
    )


@per_model
def new_parents(c: JobColumns) -> AnySelect:
    edge = c.dependencies.c
    fresh = select(edge.parent_id).where(edge.state == constant("new")).distinct()
    return fresh.order_by(edge.parent_id).limit(constant(BATCH))


@per_model
def watch(c: JobColumns) -> Update:
    """Have the given jobs leave a signal when they end. Locked ones are left for next time."""
    parents = unnest("parents", {"id": BigInteger()})
    unwatched = (
        select(c.id)
        .where(looks_up(c.id, parents.c.id), ~c.watched)
        .with_for_update(of=c.table, key_share=True, skip_locked=True)
        .cte("unwatched")
    )
    return update_queue(c, {c.watched: true()}).where(looks_up(c.id, unwatched.c.id))


@per_model
def settle(c: JobColumns) -> Insert:
    """Pass the fate of the given parents on to their children."""
    edges = _settled_edges(c)
    tally = (
        select(
            edges.c.child_id,
            func.count().filter(edges.c.state == constant("done")).label("done"),
            func.min(edges.c.reason).filter(edges.c.state == constant("failed")).label("reason"),
        )
        .where(edges.c.state != constant("watching"))
        .group_by(edges.c.child_id)
        .subquery("tally")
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
    children = (
        update_queue(c, values)
        .where(looks_up(c.id, tally.c.child_id))
        .returning(c.id, c.serial_key, c.status, c.parents_left)
        .cte("children")
    )
    # A death passes down in turn, and a job with a serial key now waits for that alone.
    follow_up = select(children.c.id, children.c.serial_key).where(
        or_(
            children.c.status == constant("dead"),
            and_(children.c.serial_key.is_not(None), children.c.parents_left == constant(0)),
        )
    )
    return insert(c.signals).from_select(["job_id", "serial_key"], follow_up)


def _settled_edges(c: JobColumns) -> CTE:
    parents, edge = unnest("parents", {"id": BigInteger()}), c.dependencies.c
    live = c.table.alias("live")
    past = (
        select(c.history.c.status, c.history.c.result)
        .where(c.history.c.id == parents.c.id, live.c.id.is_(None))
        .limit(constant(1))
        .lateral("past")
    )
    status = func.coalesce(live.c.status, past.c.status, constant("gone"))
    state = case(
        (status == constant("done"), constant("done")),
        (or_(live.c.id.is_(None), status == constant("dead")), constant("failed")),
        (live.c.watched, constant("watching")),
        else_=constant("new"),
    )
    reason = func.concat(constant("Its parent, job "), parents.c.id, constant(", is "), status)
    fates = (
        select(parents.c.id, state.label("state"), reason.label("reason"), past.c.result)
        .select_from(
            parents.outerjoin(live, looks_up(live.c.id, parents.c.id)).outerjoin(past, true())
        )
        .subquery("fates")
    )
    return (
        update(c.dependencies)
        .values(state=fates.c.state, result=fates.c.result)
        .where(
            looks_up(edge.parent_id, fates.c.id),
            edge.state.not_in([constant("done"), fates.c.state]),
        )
        .returning(edge.child_id, edge.state, fates.c.reason)
        .cte("settled")
    )


@per_model
def forget_parents(c: JobColumns) -> Delete:
    """Drop the dependencies of the given jobs, if those have left the live table."""
    ended, edge = unnest("ended", {"id": BigInteger()}), c.dependencies.c
    gone = select(ended.c.id).where(~exists().where(looks_up(c.id, ended.c.id))).subquery("gone")
    return delete(c.dependencies).where(looks_up(edge.child_id, gone.c.id))
