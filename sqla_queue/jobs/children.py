"""Children: the jobs that `ctx.run()` and `ctx.map()` start, and whose results they wait for.

Each is a row of the dependencies table that names the step. That table speaks of who waits for
whom, so it has the job with the step as `child_id`, and the job that was started as `parent_id`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Text,
    and_,
    bindparam,
    cast,
    delete,
    exists,
    func,
    select,
)
from sqlalchemy.dialects.postgresql import insert

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect, Condition, constant, update_queue
from sqla_queue.db.keys import looks_up
from sqla_queue.jobs import signals, stored_results
from sqla_queue.schema.columns import JobColumns, per_model


class Outcome(NamedTuple):
    id: int
    status: str
    result: str | None
    last_error: str | None


_JOB, _STEP = (bindparam(name, type_=BigInteger) for name in ("waiting_id", "step_number"))
_STARTED = unnest("started", {"id": BigInteger()})


def add(connection: Connection, c: JobColumns, job_id: Any, step: int, ids: Sequence[int]) -> bool:
    """Record that a step waits for these jobs. Return whether they in turn wait for its job."""
    started = sorted(set(ids))
    parameters = {"waiting_id": job_id, "step_number": step, "started_id": started}
    keyed = connection.execute(_add(c), parameters).all()
    signals.send(connection, c, started, [])
    if not keyed:
        return False
    above = _with_ancestors(connection, c, job_id)
    keys = set(above.values()) - {None}
    return any(child in above or serial_key in keys for child, serial_key in keyed)


@per_model
def _add(c: JobColumns) -> Executable:
    """Select those of the children that have a key, by which they may wait for another job."""
    edges = insert(c.dependencies).from_select(
        ["child_id", "step", "parent_id"], select(_JOB, _STEP, _STARTED.c.id)
    )
    # After a deploy has renamed a step, it may ask for a unique child that it has already.
    edges = edges.on_conflict_do_update(
        index_elements=["child_id", "parent_id"], set_={"step": edges.excluded.step}
    )
    # A job takes its dependencies with it when it ends only if it has a count of parents.
    counted = update_queue(c, {c.parents_left: constant(0)}).where(
        c.id == _JOB, c.parents_left.is_(None)
    )
    has_key = func.coalesce(c.serial_key, c.unique_key).is_not(None)
    keyed = select(c.id, c.serial_key).where(looks_up(c.id, _STARTED.c.id), has_key)
    return keyed.add_cte(edges.cte("_added"), counted.cte("_counted"))


def _with_ancestors(connection: Connection, c: JobColumns, job_id: int) -> dict[int, str | None]:
    """The serial keys of a job and of all that wait for it in a step. Citus has no recursion."""
    found: dict[int, str | None] = {}
    ids = {job_id}
    while ids:
        rows = connection.execute(_with_waiters(c), {"started_id": sorted(ids)}).all()
        found |= {each: serial_key for each, serial_key, _ in rows}
        ids = {each for *_, waiters in rows for each in waiters or ()} - found.keys()
    return found


@per_model
def _with_waiters(c: JobColumns) -> AnySelect:
    edge = c.dependencies.c
    waiters = select(func.array_agg(edge.child_id)).where(
        edge.parent_id == c.id, edge.step.is_not(None)
    )
    is_live = (c.status != constant("dead")).is_(True)
    found = select(c.id, c.serial_key, waiters.scalar_subquery())
    return found.where(looks_up(c.id, _STARTED.c.id), is_live)


def outcomes(connection: Connection, c: JobColumns, job_id: Any, step: int) -> list[Outcome] | None:
    """How the children of a step have ended, or `None` if some have yet to."""
    parameters = {"waiting_id": job_id, "step_number": step}
    if connection.scalar(_is_waiting(c), parameters):
        return None
    return list(map(Outcome._make, connection.execute(_outcomes(c), parameters)))


@per_model
def _is_waiting(c: JobColumns) -> AnySelect:
    return select(exists().where(_of_step(c), c.dependencies.c.state == constant("waiting")))


@per_model
def _outcomes(c: JobColumns) -> AnySelect:
    edge = c.dependencies.c
    stored = stored_results.of_parent(c, edge.parent_id).scalar_subquery()
    error = select(c.last_error).where(c.id == edge.parent_id, edge.state != constant("done"))
    result = cast(func.coalesce(edge.result, stored), Text)
    return select(edge.parent_id, edge.state, result, error.scalar_subquery()).where(_of_step(c))


def forget(connection: Connection, c: JobColumns, job_id: Any, step: int) -> None:
    parameters = {"waiting_id": job_id, "step_number": step}
    connection.execute(delete(c.dependencies).where(_of_step(c)), parameters)


def _of_step(c: JobColumns) -> Condition:
    return and_(c.dependencies.c.child_id == _JOB, c.dependencies.c.step == _STEP)
