"""How logical replication publishes history, which limits what maintenance may do to it.

PostgreSQL replicates rows but not DDL. A subscriber that is sent a row for a table that it lacks
stops applying changes, those of the application's tables too.
"""

from dataclasses import dataclass

from sqlalchemy import Connection, text

from sqla_queue.db.catalog import Relation

# The view lists a partitioned table itself only under `publish_via_partition_root`, and otherwise
# lists its partitions.
_PUBLICATIONS = text("""
SELECT DISTINCT pubname, c.relispartition
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_publication_tables ON schemaname = nspname AND tablename = relname
WHERE c.oid = :table OR c.oid IN (SELECT inhrelid FROM pg_inherits WHERE inhparent = :table)
ORDER BY 1""")


@dataclass(frozen=True)
class Publications:
    names: list[str]
    """All that publish history. No row may then be moved: a subscriber would see it deleted from
    one partition, and inserted into a table that it lacks."""
    by_partition: list[str]
    """Those that send a row under its partition's name, so that no partition may be added."""


def of(connection: Connection, history: Relation) -> Publications:
    rows = connection.execute(_PUBLICATIONS, {"table": history.oid}).all()
    return Publications(
        names=[name for name, _ in rows],
        by_partition=[name for name, is_partition in rows if is_partition],
    )
