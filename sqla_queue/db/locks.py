"""Advisory locks on a queue, one for each purpose.

They end with the transaction. Behind a pooler, a session's lock could outlive its owner.
"""

from sqlalchemy import Connection, Integer, Text, bindparam, cast, func, select

from sqla_queue.db.expressions import AnySelect, TableOid
from sqla_queue.schema.columns import QueueColumns, per_model


def lock(connection: Connection, c: QueueColumns, purpose: str) -> None:
    connection.execute(_statement(c, "pg_advisory_xact_lock"), {"purpose": purpose})


def try_lock(connection: Connection, c: QueueColumns, purpose: str) -> bool:
    return bool(connection.scalar(_statement(c, "pg_try_advisory_xact_lock"), {"purpose": purpose}))


@per_model
def _statement(c: QueueColumns, function: str) -> AnySelect:
    purpose = func.hashtext(bindparam("purpose", type_=Text))
    return select(getattr(func, function)(cast(TableOid(c.table), Integer), purpose))
