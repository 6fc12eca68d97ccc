"""Inserting jobs, and what goes with them."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Double,
    Insert,
    Text,
    Update,
    bindparam,
    case,
    cast,
    delete,
    false,
    func,
    null,
    select,
    text,
    true,
)
from sqlalchemy.dialects.postgresql import JSONB, insert

from sqla_queue.schema.columns import JobColumns, RowColumns, per_model
from sqla_queue.schema.indexes import HOLDS_UNIQUE_KEY
from sqla_queue.sql import hints
from sqla_queue.sql.arrays import unnest
from sqla_queue.sql.elements import NOW, Values, constant, from_now, json_text, update_queue
from sqla_queue.sql.finish import after_leaving, flow_columns
from sqla_queue.sql.keys import key_types, labelled_keys, same_row
from sqla_queue.sql.multirow import shared_value
from sqla_queue.sql.typing import AnySelect

_DUE = from_now(bindparam("delay_seconds", type_=Double))


@per_model
def insert_jobs(c: JobColumns, *, delayed: bool, unique: bool, notifies: bool = False) -> Insert:
    """Execute with `payload_json` and the values of any other columns, for one job or many."""
    statement = insert(c.table).values(payload=json_text("payload_json"))
    if delayed:
        statement = statement.values(run_at=_DUE)
    if not unique:
        return statement.returning(c.id, *_hint(c, notifies), sort_by_parameter_order=True)
    return statement.on_conflict_do_nothing(
        index_elements=[c.task, c.unique_key], index_where=text(HOLDS_UNIQUE_KEY)
    ).returning(c.task, c.unique_key, c.id)


@per_model
def insert_bulk(c: JobColumns, shared: tuple[str, ...], *, notifies: bool) -> AnySelect:
    """One job per line of `payload_lines`, all with the same `shared_*` values.

    Returns the first and the last new id, and all of them as JSON if they are not consecutive.
    """
    lines = func.string_to_array(bindparam("payload_lines", type_=Text), constant("\n"))
    values: dict[str, Any] = {"payload": cast(func.unnest(lines), JSONB)}
    for key in shared:
        if key == "delay_seconds":
            values["run_at"] = from_now(bindparam(f"shared_{key}", type_=Double))
        else:
            values[key] = shared_value(c.table.c[key])
    inserted = insert(c.table).from_select(list(values), select(*values.values())).returning(c.id)
    new_id = inserted.cte("_inserted").c.id
    first, last = func.min(new_id), func.max(new_id)
    listed = select(cast(func.json_agg(new_id), Text)).correlate(None).scalar_subquery()
    return select(first, last, case((last - first >= func.count(), listed)), *_hint(c, notifies))


def _hint(c: JobColumns, notifies: bool) -> list[ColumnElement[Any]]:
    return [hints.sending(c, hints.NEW_WORK)] if notifies else []


@per_model
def take_back(c: JobColumns) -> AnySelect:
    """Delete jobs that this transaction has inserted."""
    jobs = delete(c.table).where(same_row(c, unnest("rows", key_types(c))))
    deleted = jobs.returning(*labelled_keys(c), *flow_columns(c)).cte("_taken_back")
    return select(func.count()).select_from(deleted).add_cte(*after_leaving(c, deleted))


@per_model
def unique_holders(c: JobColumns, *, started: bool) -> AnySelect:
    """The jobs that hold the given unique keys.

    Those that have not started are locked against claims until this transaction ends, so that
    they see what it wrote. The lock is shared: other duplicates don't wait for it.
    """
    wanted = unnest("wanted", {"task": Text(), "key": Text()})
    holder = select(c.task, c.unique_key, c.id).where(
        c.task == wanted.c.task, c.unique_key == wanted.c.key
    )
    if started:
        holder = holder.where(c.unique_until_finished, c.started_at.is_not(None))
    else:
        holder = holder.where(c.started_at.is_(None)).with_for_update(read=True, key_share=True)
    found = holder.limit(constant(1)).lateral("_holder")
    return select(found).select_from(wanted.join(found, true()))


@per_model
def insert_dependencies(c: JobColumns) -> Insert:
    children, parents = (unnest(name, {"id": BigInteger()}) for name in ("children", "parents"))
    edges = select(children.c.id, parents.c.id).join_from(children, parents, true())
    return insert(c.dependencies).from_select(["child_id", "parent_id"], edges)


@per_model
def signal(c: JobColumns) -> Insert:
    """Ask for a look at each of some parents and serial keys."""
    wanted = unnest("signals", {"id": BigInteger(), "key": Text()})
    return insert(c.signals).from_select(
        ["job_id", "serial_key"], select(wanted.c.id, wanted.c.key)
    )


@per_model
def enqueue_rows(c: RowColumns) -> Update:
    """Queue the given rows. One that is running keeps its claim, and runs again afterwards."""
    rows, is_running = unnest("rows", key_types(c)), c.status == constant("processing")
    values: Values = {
        c.priority: bindparam("new_priority", type_=c.priority.type),
        c.max_attempts: bindparam("new_max_attempts", type_=c.max_attempts.type),
        c.headers: bindparam("new_headers", type_=c.headers.type),
        c.run_at: func.coalesce(bindparam("new_run_at", type_=c.run_at.type), _DUE),
        c.enqueued_at: NOW,
        c.again: func.coalesce(is_running, false()),
    }
    cleared = (c.started_at, c.finished_at, c.result, c.last_error, c.errors, c.progress)
    afresh: Values = {c.status: constant("pending"), c.attempts: constant(0)}
    afresh |= dict.fromkeys(cleared, null()) | {c.lease_lapsed: false()}
    values |= {column: case((is_running, column), else_=new) for column, new in afresh.items()}
    return update_queue(c, values).where(same_row(c, rows)).returning(rows.c.position, *values)
