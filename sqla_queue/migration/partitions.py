"""History's partitioning, and the default partition without which no job could finish."""

from alembic.operations.ops import DropTableOp, UpgradeOps

from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.steps import Step, after_creating, execute
from sqla_queue.migration.tables import QueueTable
from sqla_queue.schema.storage import CreateDefaultPartition, default_partition_name


def complete(catalog: Catalog, upgrade: UpgradeOps, history: QueueTable) -> None:
    if history.role != "history":
        return
    table = history.table
    create_default = execute(CreateDefaultPartition(table))
    if history.drop:  # reflection doesn't see partitioning, and the downgrade needs it
        history.drop.table_kw["postgresql_partition_by"] = catalog.partition_key(table)
    if history.create or history.drop:
        after_creating(upgrade, history, create_default)
    elif catalog.lacks_default_partition(table):
        drop_default = DropTableOp(default_partition_name(table), schema=table.schema)
        upgrade.ops.append(Step([create_default], [drop_default]))
