"""Advisory locks on a queue, one for each purpose, and deleting around other people's row locks.

Advisory locks end with the transaction. Behind a pooler, a session's lock could outlive its owner.
"""

from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Delete,
    Integer,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    delete,
    func,
    select,
)

from sqla_queue.db.expressions import AnySelect, Condition, TableOid, constant
from sqla_queue.internals.expressions import system_column
from sqla_queue.schema.columns import QueueColumns, per_model

_TRY = "pg_try_advisory_xact_lock"
# By default the server has room for some 6,400 locks in all.
_SHARED_OUT = 4096


def lock(connection: Connection, c: QueueColumns, purpose: str) -> None:
    connection.execute(_statement(c, "pg_advisory_xact_lock"), {"purpose": purpose})


def try_lock(connection: Connection, c: QueueColumns, purpose: str) -> bool:
    return bool(connection.scalar(_statement(c, _TRY), {"purpose": purpose}))


def trying(c: QueueColumns, purpose: str, *, shared: bool = False) -> Condition:
    """`try_lock()` as a part of another statement."""
    return _call(c, f"{_TRY}_shared" if shared else _TRY, func.hashtext(constant(purpose)))


def trying_on(c: QueueColumns, name: ColumnElement[str]) -> Condition:
    """Tries to lock one of any number of names. They share a bounded number of locks by hash."""
    return _call(c, _TRY, func.hashtext(name).op("&")(constant(_SHARED_OUT - 1)))


@per_model
def _statement(c: QueueColumns, function: str) -> AnySelect:
    return select(_call(c, function, func.hashtext(bindparam("purpose", type_=Text))))


def _call(c: QueueColumns, function: str, number: ColumnElement[Any]) -> Condition:
    queue = select(cast(TableOid(c.table), Integer)).scalar_subquery()
    call: Condition = getattr(func, function)(queue, number)
    return call


def delete_unlocked(table: Table, *where: Condition) -> Delete:
    """A DELETE that passes over the rows that somebody has locked."""
    address = system_column(table, "ctid")
    free = select(address).where(*where).with_for_update(of=table, skip_locked=True)
    return delete(table).where(address == any_(func.array(free.correlate(None).scalar_subquery())))
