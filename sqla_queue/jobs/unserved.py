"""Refusing jobs for a schema that no worker looks at.

With `schemas=`, the queue's tables often stand in the default schema too, as Alembic's model of the
others. A session that was not translated to a tenant would leave its jobs there for ever.
"""

from weakref import WeakSet

from sqlalchemy import Connection, column, select, table

from sqla_queue.db.expressions import AnySelect, TableOid
from sqla_queue.db.tenancy import Tenancy
from sqla_queue.errors import ArgumentError
from sqla_queue.schema.columns import QueueColumns, per_model

_CLASS = table("pg_class", column("oid"), column("relnamespace"), schema="pg_catalog").c
_SCHEMA = table("pg_namespace", column("oid"), column("nspname"), schema="pg_catalog").c


class Queues:
    """This process's queues on one model. A row that is enqueued doesn't say which it is for."""

    def __init__(self) -> None:
        self.tenancies: WeakSet[Tenancy] = WeakSet()
        self.without_schemas: WeakSet[object] = WeakSet()


@per_model
def queues_of(_: QueueColumns) -> Queues:
    return Queues()


def refuse_unserved(connection: Connection, c: QueueColumns) -> None:
    """A translated session may name any schema, since a tenant can be listed later."""
    queues, declared = queues_of(c), c.table.schema
    if not queues.tenancies or queues.without_schemas:
        return
    if connection.schema_for_object(c.table) != declared:
        return
    schema = declared or connection.scalar(_on_search_path(c))
    if schema and not any(each.lists(schema, connection) for each in queues.tenancies):
        raise ArgumentError(
            f"This session leads to {c.table.name} in schema {schema!r}, which schemas= does not "
            "list, so no worker would look there. Bind it to engine.execution_options("
            f"schema_translate_map={{{declared!r}: tenant}}), or list that schema"
        )


@per_model
def _on_search_path(c: QueueColumns) -> AnySelect:
    is_it = (_CLASS.oid == TableOid(c.table), _SCHEMA.oid == _CLASS.relnamespace)
    return select(_SCHEMA.nspname).where(*is_it)
