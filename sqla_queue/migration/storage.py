"""History's partitioning and the tables' storage settings, which Alembic leaves out."""

from collections.abc import Sequence

from alembic.operations.ops import DropTableOp, ExecuteSQLOp, UpgradeOps
from sqlalchemy import ClauseElement

from sqla_queue.jobs import history_period, large_arguments
from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.operations import DIALECT, PREPARER, Reversible, after_creating, execute
from sqla_queue.migration.tables import QueueTable
from sqla_queue.schema.install import QUEUE
from sqla_queue.schema.storage import (
    HOLD_PAYLOADS,
    CompressPayloads,
    CreateDefaultPartition,
    SetStorage,
    default_partition_name,
    storage_settings,
)

_BOOLEANS = {"on": "true", "yes": "true", "off": "false", "no": "false"}


def complete_partitions(catalog: Catalog, upgrade: UpgradeOps, history: QueueTable) -> None:
    """Give history its default partition, without which no job could finish."""
    if history.role != "history":
        return
    table = history.table
    create_default = execute(CreateDefaultPartition(table))
    # Reflection doesn't see partitioning, and the downgrade needs it to create the table again.
    if history.drop:
        history.drop.table_kw["postgresql_partition_by"] = catalog.partition_key(table)
    if history.create or history.drop:
        after_creating(upgrade, history, create_default)
    elif catalog.lacks_default_partition(table):
        drop_default = DropTableOp(default_partition_name(table), schema=table.schema)
        upgrade.ops.append(Reversible([create_default], [drop_default]))


def record_history_period(upgrade: UpgradeOps, jobs: QueueTable) -> None:
    """Record the model's period, in case another service's worker is the first to start."""
    c = jobs.table.info.get(QUEUE) if jobs.role == "jobs" else None
    if c and (period := history_period.chosen(c)):
        upgrade.ops.append(Reversible([_written_out(history_period.recording(c, period))]))


def keep_arguments_on_downgrade(upgrade: UpgradeOps, tables: Sequence[QueueTable]) -> None:
    """Put large arguments back into their jobs' rows before a downgrade drops their table."""
    created = {each.table: each.create for each in tables if each.create}
    for jobs in (each.table for each in tables if each.role == "jobs" and not each.create):
        if (c := jobs.info.get(QUEUE)) and c.arguments in created:
            updates = (large_arguments.putting_back(c, table) for table in (c.table, c.history))
            after_creation = upgrade.ops.index(created[c.arguments]) + 1
            upgrade.ops.insert(after_creation, Reversible(backward=[*map(_written_out, updates)]))


def _written_out(statement: ClauseElement) -> ExecuteSQLOp:
    sql = statement.compile(dialect=DIALECT, compile_kwargs={"literal_binds": True})
    return execute(" ".join(str(sql).splitlines()))


def complete_settings(catalog: Catalog, upgrade: UpgradeOps, queue_table: QueueTable) -> None:
    table = queue_table.table
    # SQLAlchemy 2.1 reflects storage settings, but a downgrade that passes them to create_table()
    # fails on 2.0. They are set with ALTER TABLE instead.
    if queue_table.drop:
        queue_table.drop.table_kw.pop("postgresql_with", None)
    if queue_table.create or queue_table.drop:
        if settings := storage_settings(table) if queue_table.create else catalog.storage(table):
            after_creating(upgrade, queue_table, execute(SetStorage(table, settings)))
        if queue_table.role in HOLD_PAYLOADS:
            after_creating(upgrade, queue_table, execute(CompressPayloads(table)))
    elif queue_table.is_declared:
        _compare_settings(catalog, upgrade, queue_table)


def _compare_settings(catalog: Catalog, upgrade: UpgradeOps, queue_table: QueueTable) -> None:
    """Correct the settings that the library or the model names. Others are the administrator's."""
    table = queue_table.table
    own = table.dialect_kwargs.get("postgresql_with") if queue_table.role == "jobs" else None
    found = catalog.storage(table)
    changed = {
        name: _spelled(value)
        for name, value in (storage_settings(table) | (own or {})).items()
        if name not in found or _spelled(found[name]) != _spelled(value)
    }
    if not changed:
        return
    backward = []
    if previous := {name: found[name] for name in changed if name in found}:
        backward.append(execute(SetStorage(table, previous)))
    if new := ", ".join(name for name in changed if name not in found):
        backward.append(execute(f"ALTER TABLE {PREPARER.format_table(table)} RESET ({new})"))
    upgrade.ops.append(Reversible([execute(SetStorage(table, changed))], backward))


def _spelled(value: object) -> str:
    text = "true" if value is None else str(value).lower()
    return _BOOLEANS.get(text, text)
