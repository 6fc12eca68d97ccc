"""Checking the tables of many tenants against the models, with few statements.

One query gives a digest of each schema's tables. Schemas with the same digest have had the same
migrations, so once one of them has passed the whole check, the others need none.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from sqlalchemy import Connection, text

from sqla_queue.db.schema_check import verify_schema
from sqla_queue.errors import SchemaError
from sqla_queue.schema.columns import QueueColumns

_SHAPES = text("""
SELECT nspname, md5(concat((
    SELECT string_agg(concat_ws(' ', relname,
        ARRAY(SELECT attname FROM pg_catalog.pg_attribute
              WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY 1),
        ARRAY(SELECT conname FROM pg_catalog.pg_constraint
              WHERE conrelid = c.oid AND contype = 'c' ORDER BY 1),
        ARRAY(SELECT tgconstrrelid FROM pg_catalog.pg_trigger
              WHERE tgrelid = c.oid AND tgconstrrelid <> 0 AND tgtype & 8 <> 0
                AND relname = :live)), ' ' ORDER BY relname)
    FROM unnest(CAST(:tables AS text[])) AS wanted (name)
    CROSS JOIN LATERAL (SELECT oid, relname FROM pg_catalog.pg_class
        WHERE relname = CAST(wanted.name AS name) AND relnamespace = n.oid OFFSET 0) AS c)))
FROM pg_catalog.pg_namespace n
WHERE nspname = ANY(CAST(CAST(:schemas AS text[]) AS name[]))
  AND has_schema_privilege(n.oid, 'USAGE')""")


class TenantCheck:
    def __init__(self, c: QueueColumns) -> None:
        self._columns = c
        self._fit: set[str] = set()
        self._problems: dict[tuple[str, str], str] = {}
        """By schema and digest. A schema may be dropped or changed after its digest is taken, so
        its problem says nothing of the others."""

    def shapes(self, connection: Connection, schemas: Sequence[str]) -> dict[str, str]:
        """The digest of each schema that exists, and that this role may use."""
        c = self._columns
        tables = [table.name for table in c.tables]
        parameters = {"schemas": list(schemas), "tables": tables, "live": c.table.name}
        return {row.nspname: row.md5 for row in connection.execute(_SHAPES, parameters)}

    def problem(
        self,
        schema: str,
        shape: str | None,
        block: Callable[[], AbstractContextManager[Connection]],
    ) -> str | None:
        """What is wrong with a schema, if anything. `block` gives a connection translated to it."""
        if shape is None:
            return "The schema does not exist, or this role lacks USAGE on it"
        if shape not in self._fit and (schema, shape) not in self._problems:
            try:
                with block() as connection:
                    verify_schema(connection, self._columns)
            except SchemaError as error:
                self._problems[schema, shape] = str(error)
            else:
                self._fit.add(shape)
        return None if shape in self._fit else self._problems[schema, shape]
