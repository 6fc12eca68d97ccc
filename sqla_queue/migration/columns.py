"""What Alembic misses about a queue's columns: server defaults, enum types and imports."""

from collections.abc import Iterable, Iterator
from typing import Any

from alembic.autogenerate.api import AutogenContext
from alembic.operations.ops import (
    AddColumnOp,
    AlterColumnOp,
    CreateTableOp,
    ModifyTableOps,
    UpgradeOps,
)
from sqlalchemy import ARRAY, Column, Enum, TypeDecorator
from sqlalchemy.dialects import postgresql
from sqlalchemy.types import TypeEngine

from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.operations import DIALECT, Imports, Reversible, execute
from sqla_queue.migration.tables import QueueTable, is_library_column
from sqla_queue.schema.companions import ROLE

EnumKey = tuple[str | None, str | None]


def compare_default(
    catalog: Catalog, change: AlterColumnOp, found: Column[Any], wanted: Column[Any]
) -> None:
    """Compare a library column's server default. Alembic does so only if env.py asks it to."""
    if wanted.primary_key or not is_library_column(wanted.table.info[ROLE], wanted.name):
        return
    if not catalog.means_the_same(found.table, _default(found), _default(wanted)):
        change.existing_server_default = found.server_default
        change.modify_server_default = wanted.server_default


def _default(column: Column[Any]) -> str:
    default = DIALECT.ddl_compiler(DIALECT, None).get_column_default_string(column)  # type: ignore[arg-type]
    return "NULL" if default is None else f"CAST({default} AS {column.type.compile(DIALECT)})"


class _ExistingEnum(postgresql.ENUM):
    """An enum type that a revision refers to without creating it.

    Alembic writes a type as its module and repr, and on SQLAlchemy 2.0 that repr leaves out
    `create_type`.
    """

    __module__ = postgresql.ENUM.__module__

    def __repr__(self) -> str:
        labels = "".join(f"{label!r}, " for label in self.enums)
        schema = f"schema={self.schema!r}, " if self.schema else ""
        return f"ENUM({labels}name={self.name!r}, {schema}create_type=False)"


def complete_types(context: AutogenContext, upgrade: UpgradeOps, tables: list[QueueTable]) -> None:
    """Create and drop the enum types of the application's columns on a job table and its history.

    The two tables share each type. Alembic would create it with both tables, even if it exists,
    would not create it for a new column, and never drops it.
    """
    tables = [table for table in tables if table.role in ("jobs", "history")]
    columns = [column for table in tables for column in _new_columns(table.create or table.modify)]
    if modules := _modules_to_import(context, columns):
        upgrade.ops.append(Reversible([Imports(modules)]))
    if not _enums(columns) and not any(table.drop for table in tables):
        return
    existing = {
        (schema, enum["name"])
        for enum in context.inspector.get_enums("*")  # type: ignore[attr-defined]
        for schema in (enum["schema"], *([None] if enum["visible"] else []))
    }
    with_tables = _enums(
        column
        for operation in upgrade.ops
        if isinstance(operation, CreateTableOp)
        for column in _new_columns(operation)
    )
    for key, enum in _enums(columns).items():
        if key not in existing:
            native = _reference(enum)
            create = [] if key in with_tables else [execute(postgresql.CreateEnumType(native))]
            upgrade.ops.insert(0, Reversible(create, [execute(postgresql.DropEnumType(native))]))
    for table in tables:
        if table.create:
            _refer_to_existing(table.create, existing)
        elif table.drop and _refer_to_existing(in_downgrade := table.drop.reverse(), existing):
            upgrade.ops[upgrade.ops.index(table.drop)] = in_downgrade.reverse()


def _new_columns(operation: CreateTableOp | ModifyTableOps | None) -> list[Column[Any]]:
    if isinstance(operation, CreateTableOp):
        return [item for item in operation.columns if isinstance(item, Column)]
    changes = operation.ops if operation else []
    return [change.column for change in changes if isinstance(change, AddColumnOp)]


def _layers(type_: TypeEngine[Any]) -> Iterator[TypeEngine[Any]]:
    yield type_
    if isinstance(type_, TypeDecorator):
        yield from _layers(type_.impl_instance)
    elif isinstance(type_, ARRAY):
        yield from _layers(type_.item_type)


def _enums(columns: Iterable[Column[Any]]) -> dict[EnumKey, Enum]:
    return {
        (type_.schema, type_.name): type_
        for column in columns
        for type_ in _layers(column.type)
        if isinstance(type_, Enum) and type_.native_enum
    }


def _reference(enum: Enum) -> postgresql.ENUM:
    return _ExistingEnum(*enum.enums, name=enum.name, schema=enum.schema, create_type=False)


def _refer_to_existing(operation: CreateTableOp, existing: set[EnumKey]) -> bool:
    """Keep `op.create_table()` from creating enum types that exist. Return whether it had any."""
    if not existing.intersection(_enums(_new_columns(operation))):
        return False
    table = operation.to_table()  # a copy, so the models stay as they are
    for column in table.columns:
        for key, enum in _enums([column]).items():
            if key in existing:
                is_array = any(isinstance(layer, ARRAY) for layer in _layers(column.type))
                column.type = postgresql.ARRAY(_reference(enum)) if is_array else _reference(enum)
    operation.columns = [*table.columns, *table.constraints]
    return True


def _modules_to_import(context: AutogenContext, columns: list[Column[Any]]) -> set[str]:
    """The modules of custom column types, which Alembic names in a revision but doesn't import."""
    if context.opts.get("user_module_prefix") is not None or context.opts.get("render_item"):
        return set()
    modules = {type(layer).__module__ for column in columns for layer in _layers(column.type)}
    return {module for module in modules if not module.startswith("sqlalchemy.")}
