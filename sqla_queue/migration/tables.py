"""Which tables belong to a queue, and what the revision does to each."""

from collections.abc import Iterator
from dataclasses import dataclass

from alembic.autogenerate.api import AutogenContext
from alembic.operations.ops import (
    CreateTableOp,
    DropTableOp,
    MigrateOperation,
    ModifyTableOps,
    UpgradeOps,
)
from sqlalchemy import MetaData, Table
from sqlalchemy.orm import MappedColumn

from sqla_queue.schema import JobMixin, QueueMixin
from sqla_queue.schema.companions import ROLE, suffixed

_OF_JOBS = (
    *("registry", "history", "arguments", "signals"),
    *("dependencies", "schedules", "steps", "messages"),
)
_COMPANIONS = {
    "jobs": {role: role for role in _OF_JOBS},
    "rows": {"registry": "queue_registry"},
}
_MIXINS = {"jobs": JobMixin, "rows": QueueMixin}
_REGISTRY_COLUMNS = {"kind", "name", "data", "updated_at"}


@dataclass
class QueueTable:
    """A table that is part of a queue before the revision, after it, or both."""

    table: Table
    role: str
    is_declared: bool
    """False once the mixin is gone from the models. Then `table` is no more than a name."""
    create: CreateTableOp | None = None
    drop: DropTableOp | None = None
    modify: ModifyTableOps | None = None

    @property
    def changes(self) -> list[MigrateOperation]:
        return self.modify.ops if self.modify else []


def declared_tables(context: AutogenContext) -> list[Table]:
    return [table for table in context.sorted_tables if ROLE in table.info]


def is_library_column(role: str, name: str) -> bool:
    mixin = _MIXINS.get(role)
    return mixin is None or isinstance(vars(mixin).get(name), MappedColumn)


def queue_tables(context: AutogenContext, upgrade: UpgradeOps) -> list[QueueTable]:
    def key(schema: str | None, name: str) -> tuple[str | None, str]:
        return schema or context.inspector.default_schema_name, name

    declared = [
        QueueTable(table, table.info[ROLE], is_declared=True)
        for table in declared_tables(context)
        if context.run_name_filters(table.schema, "schema", {})
        and context.run_name_filters(table.name, "table", {"schema_name": table.schema})
        and context.run_object_filters(table, table.name, "table", False, None)
    ]
    tables = {
        key(each.table.schema, each.table.name): each
        for each in (*_of_removed_queues(context, upgrade), *declared)
    }
    for operation in upgrade.ops:
        if not isinstance(operation, CreateTableOp | DropTableOp | ModifyTableOps):
            continue
        if (table := tables.get(key(operation.schema, operation.table_name))) is None:
            continue
        if isinstance(operation, CreateTableOp):
            table.create = operation
        elif isinstance(operation, DropTableOp):
            table.drop = operation
        else:
            table.modify = operation
    return list(tables.values())


def _of_removed_queues(context: AutogenContext, upgrade: UpgradeOps) -> Iterator[QueueTable]:
    """The tables of each queue whose registry the revision drops."""
    for drop in upgrade.ops:
        if not isinstance(drop, DropTableOp) or _REGISTRY_COLUMNS - {*drop.to_table().c.keys()}:
            continue
        existing = context.inspector.get_table_names(drop.schema)
        for name in existing:
            for kind, companions in _COMPANIONS.items():
                if suffixed(name, companions["registry"]) != drop.table_name:
                    continue
                names = {role: suffixed(name, suffix) for role, suffix in companions.items()}
                for role, member in {kind: name, **names}.items():
                    if member in existing:
                        table = Table(member, MetaData(), schema=drop.schema)
                        yield QueueTable(table, role, is_declared=False)
