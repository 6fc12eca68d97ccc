"""Server defaults of the library's columns. Alembic compares none unless env.py asks it to."""

from typing import Any

from alembic.operations.ops import AlterColumnOp
from sqlalchemy import Column

from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.steps import DIALECT
from sqla_queue.migration.tables import is_library_column
from sqla_queue.schema.companions import ROLE


def compare(
    catalog: Catalog, change: AlterColumnOp, found: Column[Any], wanted: Column[Any]
) -> None:
    if wanted.primary_key or not is_library_column(wanted.table.info[ROLE], wanted.name):
        return
    if not catalog.means_the_same(found.table, _default(found), _default(wanted)):
        change.existing_server_default = found.server_default
        change.modify_server_default = wanted.server_default


def _default(column: Column[Any]) -> str:
    default = DIALECT.ddl_compiler(DIALECT, None).get_column_default_string(column)  # type: ignore[arg-type]
    return "NULL" if default is None else f"CAST({default} AS {column.type.compile(DIALECT)})"
