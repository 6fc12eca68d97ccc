"""Adding the library's indexes and constraints to a table that is in use.

CREATE INDEX CONCURRENTLY commits whatever came before it, while the revision is stamped only at
its end. So the builds, the constraints and the columns they need go first, in a form that can run
twice. All the rest, the application's own operations included, follows in one transaction with the
stamp.
"""

from collections.abc import Iterable, Sequence
from copy import copy

from alembic.autogenerate.api import AutogenContext
from alembic.operations.ops import (
    AddColumnOp,
    CreateIndexOp,
    DropColumnOp,
    DropIndexOp,
    MigrateOperation,
    UpgradeOps,
)
from sqlalchemy import Index, Table
from sqlalchemy.schema import conv

from sqla_queue.migration import checks
from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.checks import CheckWork
from sqla_queue.migration.indexes import columns_used, is_declared_by_library, is_named_like_ours
from sqla_queue.migration.operations import PREPARER, Autocommit, Reversible, execute
from sqla_queue.migration.tables import QueueTable, is_library_column
from sqla_queue.schema.companions import suffixed

Operations = list[MigrateOperation]


def rearrange(context: AutogenContext, upgrade: UpgradeOps, table: QueueTable) -> None:
    """Move the work on indexes and constraints to the revision's ends, and make it concurrent."""
    if table.create or table.drop:
        return
    check_work = checks.compare(context, table)
    # PostgreSQL cannot build an index of a partitioned table concurrently.
    indexes = {} if Catalog(context).partition_key(table.table) else _index_work(table)
    moved = [*indexes, *_column_work(table, indexes.values())] if indexes or check_work else []
    if table.modify:
        table.modify.ops = [operation for operation in table.changes if operation not in moved]
        if table.modify.is_empty():
            upgrade.ops.remove(table.modify)
    if not (moved or check_work):
        return
    moved, (forward, backward) = _without_leftovers(moved), check_work or (CheckWork(), CheckWork())
    first, last = _split(table.table, moved, forward)
    moved_back = [each.reverse() for each in reversed(moved)]
    first_back, last_back = _split(table.table, moved_back, backward)
    upgrade.ops[:] = [Reversible(first, last_back), *upgrade.ops, Reversible(last, first_back)]


def _index_work(table: QueueTable) -> dict[MigrateOperation, Index]:
    """The operations on the library's indexes."""
    declared = {index.name: is_declared_by_library(index) for index in table.table.indexes}
    return {
        operation: index
        for operation in table.changes
        if isinstance(operation, CreateIndexOp | DropIndexOp)
        and declared.get((index := operation.to_index()).name, is_named_like_ours(index))
    }


def _column_work(table: QueueTable, indexes: Iterable[Index]) -> Operations:
    """The operations on the library's columns, and on those that come and go with `indexes`."""
    used = {name for index in indexes for name in columns_used(index)}
    return [
        operation
        for operation in table.changes
        if isinstance(operation, AddColumnOp | DropColumnOp)
        and ((name := operation.to_column().name) in used or is_library_column(table.role, name))
    ]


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


def _split(
    table: Table, operations: Sequence[MigrateOperation], check_work: CheckWork
) -> tuple[Operations, Operations]:
    """Split the work into what goes before the revision's other operations, and what after."""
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
    first = [
        *_committed(check_work.before),
        *_locked(table, first + check_work.adding),
        *_committed(check_work.after + builds),
    ]
    return first, _locked(table, check_work.dropping + last)


def _committed(operations: Operations) -> Operations:
    return [Autocommit(operations)] if operations else []


def _locked(table: Table, operations: Operations) -> Operations:
    """Take the table's lock in short tries, as all its users queue behind whoever waits for it.

    A weaker lock comes first. Waiting for that one blocks no writer, and makes autovacuum give way.
    """
    name = PREPARER.format_table(table)
    lock = (
        "DO $lock$ DECLARE usual text := current_setting('lock_timeout'); BEGIN "
        f"LOCK TABLE {name} IN SHARE UPDATE EXCLUSIVE MODE; LOOP BEGIN "
        f"SET LOCAL lock_timeout = '200ms'; LOCK TABLE {name}; EXIT; "
        "EXCEPTION WHEN lock_not_available THEN PERFORM pg_sleep(1); END; END LOOP; "
        "PERFORM set_config('lock_timeout', usual, true); END $lock$"
    )
    return [execute(lock), *operations] if operations else []


def _temporary_name(operation: CreateIndexOp) -> str:
    return conv(suffixed(str(operation.index_name), "next"))


def _drop(table: Table, name: str, **options: bool) -> DropIndexOp:
    return DropIndexOp(conv(name), table.name, schema=table.schema, if_exists=True, **options)  # type: ignore[arg-type]


def _rename(table: Table, old: str, new: str) -> MigrateOperation:
    qualified = PREPARER.format_table(table, name=old)
    return execute(f"ALTER INDEX {qualified} RENAME TO {PREPARER.quote(new)}")
