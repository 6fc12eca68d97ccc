"""For registry entries that are added in the application's transaction, under its role."""

from sqlalchemy import Text, cast, func, select

from sqla_queue.db.expressions import AnySelect, Condition, TableOid, constant
from sqla_queue.schema.columns import QueueColumns

THIS_TRANSACTION = cast(func.pg_current_xact_id(), Text)
"""Such an entry keeps this in its data, under the key "transaction"."""


def is_committed(c: QueueColumns) -> Condition:
    """Whether an entry was added by another transaction than this one, which may yet roll back."""
    writer = c.registry.c.data["transaction"].astext
    return cast(func.pg_current_xact_id_if_assigned(), Text).is_distinct_from(writer)


def rights(c: QueueColumns) -> AnySelect:
    """Select whether this role may read entries, and add them. NULL if the table is missing."""
    table = TableOid(c.registry)
    return select(*(func.has_table_privilege(table, constant(to)) for to in ("SELECT", "INSERT")))
