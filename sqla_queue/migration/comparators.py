"""Where the library joins autogenerate: before, during and after Alembic's own comparison."""

from typing import Any

from alembic.autogenerate import comparators
from alembic.autogenerate.api import AutogenContext
from alembic.operations.ops import AlterColumnOp, CreateTableOp, ModifyTableOps, UpgradeOps
from alembic.util import DispatchPriority
from sqlalchemy import Column, Table

from sqla_queue.internals.alembic import add_name_filter
from sqla_queue.migration import columns, indexes, online, storage
from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.tables import declared_tables, queue_tables
from sqla_queue.schema.companions import ROLE
from sqla_queue.schema.install import require_postgresql


@comparators.dispatch_for("schema", qualifier="postgresql", priority=DispatchPriority.FIRST)
def _choose_tables(context: AutogenContext, _: UpgradeOps, schemas: set[str | None]) -> None:
    """Hide history's partitions, and look at a queue's schema even without `include_schemas`."""
    models = {(table.schema, table.name) for table in context.sorted_tables}
    hidden = Catalog(context).history_partitions() - models
    added = {
        table.schema
        for table in declared_tables(context)
        if table.schema not in (*schemas, None, context.inspector.default_schema_name)
        and context.run_name_filters(table.schema, "schema", {})
    }
    schemas.update(added)

    def is_compared(name: str | None, kind: str, parents: Any) -> bool:
        if kind != "table":
            return True
        table = (parents["schema_name"], name)
        return table in models if table[0] in added else table not in hidden

    # Partitions must be hidden before reflection, or Alembic reads each one and logs it as removed.
    add_name_filter(context, is_compared)


@comparators.dispatch_for("table", qualifier="postgresql", priority=DispatchPriority.LAST)
def _compare_table(
    context: AutogenContext,
    changes: ModifyTableOps,
    _schema: str | None,
    _name: str,
    found: Table | None,
    wanted: Table | None,
) -> None:
    if found is not None and wanted is not None and ROLE in wanted.info:
        indexes.compare(context, changes, found, wanted)


@comparators.dispatch_for("column", qualifier="postgresql", priority=DispatchPriority.LAST)
def _compare_column(
    context: AutogenContext,
    change: AlterColumnOp,
    _schema: str | None,
    _table: str,
    _name: str,
    found: Column[Any],
    wanted: Column[Any],
) -> None:
    if ROLE in wanted.table.info:
        columns.compare_default(Catalog(context), change, found, wanted)
        change.kw.pop("autoincrement", None)  # means nothing to PostgreSQL, and draws a warning


@comparators.dispatch_for("schema", priority=DispatchPriority.LAST)
def _complete_revision(context: AutogenContext, upgrade: UpgradeOps, _: set[str | None]) -> None:
    for operation in upgrade.ops:
        if isinstance(operation, CreateTableOp) and ROLE in operation.info:
            require_postgresql(context.migration_context.dialect)
            # Alembic would write the library's bookkeeping into the revision.
            info = operation.info.items()
            operation.info = {k: v for k, v in info if not str(k).startswith("sqla_queue.")}
    if context.migration_context.dialect.name != "postgresql":
        return
    catalog = Catalog(context)
    tables = queue_tables(context, upgrade)
    altered = [table for table in tables if table.create or table.changes]
    for table in tables:
        # Each goes right after the table's creation, so the partition comes last and inherits.
        storage.complete_partitions(catalog, upgrade, table)
        storage.complete_settings(catalog, upgrade, table)
    storage.keep_arguments_on_downgrade(upgrade, tables)
    columns.complete_types(context, upgrade, tables)
    for table in tables:
        online.rearrange(context, upgrade, table)
    for table in altered:
        storage.record_history_period(upgrade, table)
