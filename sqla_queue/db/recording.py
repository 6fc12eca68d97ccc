"""For registry entries that are added in the application's transaction, under its role."""

import time
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, Text, cast, func, select

from sqla_queue.db.expressions import AnySelect, Condition, TableOid, constant
from sqla_queue.schema.columns import QueueColumns

THIS_TRANSACTION = cast(func.pg_current_xact_id(), Text)
"""An entry keeps the id of its writer's transaction in its data, under the key "transaction"."""

_CHECK_EVERY = 60.0


class Checks:
    """Spares busy paths the check that an entry is there, for a minute after it was found."""

    def __init__(self, c: QueueColumns) -> None:
        self._registry = c.registry
        # By dialect, as each engine has its own, and then by schema.
        self._due_at: WeakKeyDictionary[Dialect, dict[str | None, float]] = WeakKeyDictionary()

    def is_due(self, connection: Connection) -> bool:
        due_at = self._due_at.get(connection.dialect, {})
        return due_at.get(connection.schema_for_object(self._registry), 0) <= time.monotonic()

    def passed(self, connection: Connection) -> None:
        due_at = self._due_at.setdefault(connection.dialect, {})
        due_at[connection.schema_for_object(self._registry)] = time.monotonic() + _CHECK_EVERY


def is_committed(c: QueueColumns) -> Condition:
    """Whether an entry was added by another transaction than this one, which may yet roll back."""
    writer = c.registry.c.data["transaction"].astext
    return cast(func.pg_current_xact_id_if_assigned(), Text).is_distinct_from(writer)


def rights(c: QueueColumns) -> AnySelect:
    """Select whether this role may read entries, and add them. NULL if the table is missing."""
    table = TableOid(c.registry)
    return select(*(func.has_table_privilege(table, constant(to)) for to in ("SELECT", "INSERT")))
