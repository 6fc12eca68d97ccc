"""What the database knows and SQLAlchemy's reflection leaves out."""

from typing import Any

from alembic.autogenerate.api import AutogenContext
from sqlalchemy import CursorResult, Table, text

from sqla_queue.migration.operations import PREPARER, escape_colons

# The model that declared a history table may be gone, so history is recognised by its shape.
_HISTORY_PARTITIONS = """
WITH RECURSIVE partitions(oid) AS (
    SELECT inhrelid FROM pg_inherits JOIN pg_class parent ON parent.oid = inhparent
    WHERE parent.relkind = 'p' AND right(parent.relname, 8) = '_history'
      AND pg_get_partkeydef(parent.oid) = 'RANGE (finished_at)'
      AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = parent.oid AND attname = 'claimed_by')
    UNION
    SELECT inhrelid FROM pg_inherits JOIN partitions ON partitions.oid = inhparent
)
SELECT nspname, relname, pg_table_is_visible(pg_class.oid)
FROM partitions JOIN pg_class USING (oid) JOIN pg_namespace ON pg_namespace.oid = relnamespace
"""
_STORAGE = """
SELECT prefix || option_name AS name, option_value AS value
FROM pg_class main,
     LATERAL (VALUES ('', main.oid), ('toast.', main.reltoastrelid)) AS parts(prefix, oid)
     JOIN pg_class part USING (oid),
     pg_options_to_table(part.reloptions)
WHERE main.oid = to_regclass(:table)
"""
_PARTITIONING = """
SELECT pg_get_partkeydef(partrelid) AS key, partdefid <> 0 AS has_default
FROM pg_partitioned_table WHERE partrelid = to_regclass(:table)
"""
_INVALID_INDEXES = """
SELECT relname FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
WHERE indrelid = to_regclass(:table) AND NOT indisvalid
"""
_COLUMNS = """
SELECT attname FROM pg_attribute
WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_CHECKS = """
SELECT conname AS name, pg_get_expr(conbin, conrelid) AS condition, convalidated AS is_valid
FROM pg_constraint WHERE conrelid = to_regclass(:table) AND contype = 'c' ORDER BY conname
"""


class Catalog:
    """Queries on PostgreSQL's catalogue. They only read, so `alembic check` needs no new rights."""

    def __init__(self, context: AutogenContext) -> None:
        assert context.connection is not None
        self._connection = context.connection

    def history_partitions(self) -> set[tuple[str | None, str]]:
        """The schema and name of every partition of a history table, whoever made it.

        Alembic calls the default schema `None`, so a partition on the search path is also listed
        under that.
        """
        rows = self._connection.execute(text(_HISTORY_PARTITIONS)).all()
        visible = {(None, name) for _, name, is_visible in rows if is_visible}
        return {(schema, name) for schema, name, _ in rows} | visible

    def storage(self, table: Table) -> dict[str, str]:
        return {row.name: row.value for row in self._about(table, _STORAGE)}

    def partition_key(self, table: Table) -> str | None:
        key: str | None = self._about(table, _PARTITIONING).scalar()
        return key

    def lacks_default_partition(self, table: Table) -> bool:
        return any(not row.has_default for row in self._about(table, _PARTITIONING).all())

    def invalid_indexes(self, table: Table) -> set[str]:
        return set(self._about(table, _INVALID_INDEXES).scalars())

    def columns(self, table: Table) -> list[str]:
        return list(self._about(table, _COLUMNS).scalars())

    def checks(self, table: Table) -> list[Any]:
        """The `name`, `condition` and `is_valid` of each CHECK constraint."""
        return list(self._about(table, _CHECKS))

    def means_the_same(self, table: Table, one: str, other: str) -> bool:
        """Whether two SQL expressions on this table are the same.

        PostgreSQL rewrites the expressions that it stores, so their text differs from the model's.
        EXPLAIN rewrites both in the same way.
        """
        return one == other or self._plan(table, one) == self._plan(table, other)

    def _plan(self, table: Table, expression: str) -> list[str]:
        query = f"SELECT {expression} FROM ONLY {PREPARER.format_table(table)}"
        explain = text(escape_colons(f"EXPLAIN (VERBOSE, COSTS OFF) {query}"))
        lines = self._connection.scalars(explain)
        return [line for line in lines if line.lstrip().startswith("Output:")]

    def _about(self, table: Table, query: str) -> CursorResult[Any]:
        return self._connection.execute(text(query), {"table": PREPARER.format_table(table)})
