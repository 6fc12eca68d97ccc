"""Measuring the live table's statistics and bloat, and the statements that repair them online."""

import re
from dataclasses import dataclass, replace

from sqlalchemy import Connection, text

from sqla_queue.db import backends
from sqla_queue.db.catalog import LOCK_TIMEOUT, Relation, quoted
from sqla_queue.db.citus_shards import read_about, read_on_node, run_on_node, shard_of
from sqla_queue.db.expressions import constant
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.schema.indexes import OURS

SMALLEST_BLOAT = 32 * 2**20
BLOAT_FACTOR = 10
_LEFTOVER = re.compile(r"_cc(new|old)\d*$")

_HAS_OUTGROWN = text("""
SELECT least(n_live_tup, n_mod_since_analyze) > 1000 AND n_live_tup > 5 * reltuples
FROM pg_stat_all_tables JOIN pg_class ON oid = relid WHERE relid = :table""")
# Of a partial index, the count of entries may be stale by every change since the last ANALYZE.
_INDEXES = text("""
SELECT coalesce(pg_relation_size(i.oid), 0),
       least(greatest(n_live_tup, t.reltuples), greatest(i.reltuples, 0) + n_mod_since_analyze)
       * (SELECT 24 + sum(coalesce(avg_width, 16)) FROM pg_attribute a
          LEFT JOIN pg_stats s
            ON s.schemaname = counts.schemaname AND s.tablename = t.relname
           AND s.attname = a.attname
          WHERE attrelid = indrelid AND attnum = ANY(indkey)),
       i.relname, indisvalid, indisprimary
FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_class t ON t.oid = indrelid
JOIN pg_stat_all_tables counts ON relid = indrelid
WHERE indrelid = :table""")
_TABLE = text("""
SELECT pg_relation_size(oid), greatest(n_live_tup + n_dead_tup, reltuples) * (
    SELECT 28 + greatest(sum(avg_width), 200) FROM pg_stats
    WHERE pg_stats.schemaname = counts.schemaname AND tablename = counts.relname)
FROM pg_stat_all_tables counts JOIN pg_class ON oid = relid WHERE relid = :table""")
_IS_BEING_MENDED = text("""
SELECT EXISTS (
    SELECT FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE datname = current_database() AND relation = :table AND mode = 'ShareUpdateExclusiveLock'
)""")
_CANCEL = text("""
SELECT pg_cancel_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = session_user AND state = 'active'
  AND query = :statement""")


@dataclass(frozen=True)
class Size:
    bytes: int
    needed: float | None
    """Roughly the bytes that it would have if it were built afresh."""

    @property
    def is_bloated(self) -> bool:
        return self.bytes > max(SMALLEST_BLOAT, BLOAT_FACTOR * (self.needed or 0))


@dataclass(frozen=True)
class IndexState(Size):
    name: str
    is_valid: bool
    is_primary: bool


def has_outgrown_statistics(connection: Connection, table: Relation) -> bool:
    return any(row[0] for row in read_about(connection, _HAS_OUTGROWN, table.oid))


def table_size(connection: Connection, table: Relation) -> Size:
    return Size(*read_about(connection, _TABLE, table.oid)[0])


def indexes(connection: Connection, table: Relation) -> list[IndexState]:
    found = [IndexState(*row) for row in connection.execute(_INDEXES, {"table": table.oid})]
    if not (shard := shard_of(connection, table.oid)):
        return found
    sizes = {row[2]: row[:2] for row in read_on_node(connection, _INDEXES, shard)}
    on_node = ((each, *sizes.get(f"{each.name}_{shard.number}", (0, 0))) for each in found)
    return [replace(each, bytes=size, needed=needed) for each, size, needed in on_node]


def rebuildable(c: QueueColumns, found: list[IndexState]) -> list[IndexState]:
    """Return our own indexes, except the unique one, whose rebuild can fail an `ON CONFLICT`."""
    ours = {index.name for index in c.table.indexes if OURS in index.info and not index.unique}
    is_job_table = c.as_jobs is not None
    return [each for each in found if each.name in ours or (each.is_primary and is_job_table)]


def leftovers(c: QueueColumns, found: list[IndexState]) -> list[IndexState]:
    """Return the invalid indexes that interrupted rebuilds of ours left behind.

    The server may shorten an index's name to add its suffix, so names are matched by prefix.
    """
    names = [each.name for each in rebuildable(c, found)]
    return [
        each
        for each in found
        if not each.is_valid
        and (suffix := _LEFTOVER.search(each.name))
        and any(name.startswith(each.name[: suffix.start()]) for name in names)
    ]


def drop_leftovers_on_node(connection: Connection, c: QueueColumns, table: Relation) -> list[str]:
    """On Citus a node rebuilds its own index, so the coordinator has no trace of what that left."""
    if not (shard := shard_of(connection, table.oid)):
        return []
    found = [IndexState(*row) for row in read_on_node(connection, _INDEXES, shard)]
    alike = {replace(i, name=i.name.replace(f"_{shard.number}", "")): i.name for i in found}
    names = [alike[each] for each in leftovers(c, list(alike))]
    if names and is_being_mended(connection, table):
        return []
    for name in names:
        drop = constant(f"DROP INDEX {quoted(table.schema, name)}")
        limit = f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT}s'"
        run_on_node(connection, f"DO $drop$ BEGIN {limit}; EXECUTE {drop}; END $drop$", shard)
    return names


def is_being_mended(connection: Connection, table: Relation) -> bool:
    """Is a vacuum or a concurrent index build at work on the table?"""
    return bool(read_about(connection, _IS_BEING_MENDED, table.oid)[0][0])


def rebuild_statement(table: Relation, index: IndexState) -> str:
    return f"REINDEX INDEX CONCURRENTLY {quoted(table.schema, index.name)}"


def cancel(connection: Connection, statement: str) -> None:
    """Cancel our own `statement`. It is found by its text, as a pooler hides the backend's id."""
    with backends.as_login(connection):
        connection.execute(_CANCEL, {"statement": statement})
