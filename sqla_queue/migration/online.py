"""Building the library's indexes on a table that is in use.

CREATE INDEX CONCURRENTLY commits whatever came before it, while the revision is stamped only at
its end. So the builds and the columns they need go first, in a form that can run twice. All the
rest, the application's own operations included, follows in one transaction with the stamp.
"""

from collections.abc import Sequence
from copy import copy

from alembic.operations.ops import (
    AddColumnOp,
    CreateIndexOp,
    DropColumnOp,
    DropIndexOp,
    MigrateOperation,
    UpgradeOps,
)
from sqlalchemy import Table
from sqlalchemy.schema import conv

from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.indexes import columns_used, is_declared_by_library, is_named_like_ours
from sqla_queue.migration.steps import PREPARER, Autocommit, Step, execute
from sqla_queue.migration.tables import QueueTable, is_library_column
from sqla_queue.schema.companions import suffixed

Operations = list[MigrateOperation]


def rearrange(catalog: Catalog, upgrade: UpgradeOps, table: QueueTable) -> None:
    """Move the work on the library's indexes to the revision's ends, and make it concurrent."""
    if table.create or table.drop or not table.modify:
        return
    moved = _index_work(table)
    # PostgreSQL cannot build an index of a partitioned table concurrently.
    if not moved or catalog.partition_key(table.table):
        return
    table.modify.ops = [operation for operation in table.changes if operation not in moved]
    if table.modify.is_empty():
        upgrade.ops.remove(table.modify)
    moved = _without_leftovers(moved)
    first, last = _split(table.table, moved)
    first_back, last_back = _split(table.table, [each.reverse() for each in reversed(moved)])
    upgrade.ops[:] = [Step(first, last_back), *upgrade.ops, Step(last, first_back)]


def _index_work(table: QueueTable) -> Operations:
    """The operations on the library's indexes, and on the columns that come and go with them."""
    declared = {index.name: is_declared_by_library(index) for index in table.table.indexes}
    indexes = {
        operation: index
        for operation in table.changes
        if isinstance(operation, CreateIndexOp | DropIndexOp)
        and declared.get((index := operation.to_index()).name, is_named_like_ours(index))
    }
    used = {name for index in indexes.values() for name in columns_used(index)}
    columns: Operations = [
        operation
        for operation in table.changes
        if isinstance(operation, AddColumnOp | DropColumnOp)
        and ((name := operation.to_column().name) in used or is_library_column(table.role, name))
    ]
    return [*indexes, *columns] if indexes else []


def _without_leftovers(operations: Operations) -> Operations:
    """Leave out the drop of a temporary index that a failed replacement left behind.

    The new build drops that index itself before it starts.
    """
    temporary = {_temporary_name(each) for each in operations if isinstance(each, CreateIndexOp)}
    return [
        each
        for each in operations
        if not (isinstance(each, DropIndexOp) and each.index_name in temporary)
    ]


def _split(table: Table, operations: Sequence[MigrateOperation]) -> tuple[Operations, Operations]:
    """Split index work into what goes before the revision's other operations, and what after."""
    dropped = [each.index_name for each in operations if isinstance(each, DropIndexOp)]
    first: Operations = []
    builds: Operations = []
    last: Operations = [_drop(table, name) for name in dropped]
    for operation in operations:
        if isinstance(operation, AddColumnOp):
            column = operation.column
            first.append(AddColumnOp(table.name, column, schema=table.schema, if_not_exists=True))
        elif isinstance(operation, DropColumnOp):
            last.append(operation)
        elif isinstance(operation, CreateIndexOp):
            build = copy(operation)
            build.kw = {**operation.kw, "postgresql_concurrently": True}
            # Claims need the old index until the new one is ready. So the new one is built under a
            # temporary name, and renamed at the end.
            if operation.index_name in dropped:
                build.index_name = _temporary_name(operation)
                last.append(_rename(table, build.index_name, str(operation.index_name)))
            builds += [_drop(table, str(build.index_name), postgresql_concurrently=True), build]
    return [*first, Autocommit(builds)] if builds else first, last


def _temporary_name(operation: CreateIndexOp) -> str:
    return conv(suffixed(str(operation.index_name), "next"))


def _drop(table: Table, name: str, **options: bool) -> DropIndexOp:
    return DropIndexOp(conv(name), table.name, schema=table.schema, if_exists=True, **options)  # type: ignore[arg-type]


def _rename(table: Table, old: str, new: str) -> MigrateOperation:
    qualified = PREPARER.format_table(table, name=old)
    return execute(f"ALTER INDEX {qualified} RENAME TO {PREPARER.quote(new)}")
