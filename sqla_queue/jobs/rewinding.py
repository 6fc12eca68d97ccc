"""What `retry()` does to the steps of dead jobs, before it makes the jobs pending.

A step that raised is called again anyway. A wait that failed is stored as finished, so if it is the
job's last step it is opened again. With `from_step`, that step and all later ones are forgotten.
"""

from collections.abc import Sequence

from sqlalchemy import (
    BigInteger,
    Connection,
    Subquery,
    and_,
    any_,
    delete,
    func,
    insert,
    null,
    select,
    true,
    update,
)
from sqlalchemy.sql.selectable import TableValuedAlias

from sqla_queue import options as check
from sqla_queue.codec.results import RESULT
from sqla_queue.db.arrays import array, unnest
from sqla_queue.db.expressions import AnyRow, Condition, constant, has_status
from sqla_queue.db.keys import looks_up
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs import cancel
from sqla_queue.schema.columns import JobColumns


def reopen_failed(connection: Connection, c: JobColumns, where: Sequence[Condition]) -> list[int]:
    """Have these jobs wait again where a wait failed. Return the children to retry with them."""
    step, edge = c.steps.c, c.dependencies.c
    dead = _locked_dead(c, where)
    last = (
        select(step.number, step.kind, step.error.is_not(None).label("has_failed"))
        .where(step.job_id == dead.c.id)
        .order_by(step.number.desc())
        .limit(constant(1))
        .lateral("_last")
    )
    failed = connection.execute(
        select(dead.c.id, last.c.number, last.c.kind)
        .join_from(dead, last, true())
        .where(last.c.has_failed, last.c.kind != constant("step"))
    ).all()
    if timed_out := [row for row in failed if row.kind == "wait_for"]:
        given = _as_table(timed_out)
        is_given = (looks_up(step.job_id, given.c.id), step.number == given.c.number)
        connection.execute(delete(c.steps).where(*is_given))
    if not (with_children := [row for row in failed if row.kind != "wait_for"]):
        return []
    given = _as_table(with_children)
    is_given = (looks_up(step.job_id, given.c.id), step.number == given.c.number)
    connection.execute(update(c.steps).values(finished_at=null(), error=null()).where(*is_given))
    awaited_again = (
        update(c.dependencies)
        .values(state="waiting")
        .where(looks_up(edge.child_id, given.c.id), edge.step == given.c.number)
        .where(edge.state != constant("done"))
    )
    return list(connection.scalars(awaited_again.returning(edge.parent_id)))


def forget_from(
    connection: Connection, c: JobColumns, where: Sequence[Condition], name: str
) -> Condition:
    """Forget steps from the first of this name on, and return a condition for those jobs."""
    name, step, edge = check.name(name, "from_step"), c.steps.c, c.dependencies.c
    dead = _locked_dead(c, where)
    first = select(func.min(step.number)).where(step.job_id == dead.c.id, step.name == name)
    starts = connection.execute(select(dead.c.id, first.scalar_subquery().label("number"))).all()
    for job_id, number in starts:
        if number is None:
            names = select(step.name).where(step.job_id == job_id).order_by(step.number)
            known = list(dict.fromkeys(connection.scalars(names.limit(constant(100)))))
            raise ArgumentError(
                f"Job {job_id} has no step {name!r}, so no job was retried. "
                f"It has {', '.join(map(repr, known[:20])) or 'none'}"
            )
    given = _as_table(starts)
    forgotten = (
        delete(c.steps)
        .where(looks_up(step.job_id, given.c.id), step.number >= given.c.number)
        .returning(step.job_id, step.name, step.message_id, step.result)
        .returning((step.number > given.c.number).label("is_later"))
        .cte("_forgotten")
    )
    # Nobody would send them again. But the message of the named wait may be what went wrong.
    taken = select(
        forgotten.c.message_id, forgotten.c.job_id, forgotten.c.name, forgotten.c.result[RESULT]
    ).where(forgotten.c.message_id.is_not(None), forgotten.c.is_later)
    connection.execute(insert(c.messages).from_select(["id", "job_id", "name", "payload"], taken))
    unwanted = delete(c.dependencies).where(
        looks_up(edge.child_id, given.c.id), edge.step >= given.c.number
    )
    cancel.cancel_children(
        connection, c, list(connection.scalars(unwanted.returning(edge.parent_id)))
    )
    return among(c, [row.id for row in starts])


def among(c: JobColumns, ids: Sequence[int]) -> Condition:
    """Matches those of these jobs that are dead."""
    return and_(c.id == any_(array("ids", BigInteger(), {"ids": ids})), has_status(c, "dead"))


def _locked_dead(c: JobColumns, where: Sequence[Condition]) -> Subquery:
    dead = select(c.id).where(has_status(c, "dead"), *where)
    return dead.with_for_update(of=c.table, key_share=True).subquery("_dead")


def _as_table(rows: Sequence[AnyRow]) -> TableValuedAlias:
    values = {"steps_id": [row.id for row in rows], "steps_number": [row.number for row in rows]}
    return unnest("steps", {"id": BigInteger(), "number": BigInteger()}, values)
