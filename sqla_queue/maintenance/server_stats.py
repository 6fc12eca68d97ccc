"""Figures from the server's own statistics. None reads a table, or needs a special role."""

from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection, func, select, text

from sqla_queue.db import readings
from sqla_queue.db.citus_shards import read_about
from sqla_queue.db.expressions import TableOid
from sqla_queue.schema.columns import QueueColumns

_TUPLES = text("""
SELECT coalesce(sum(n_live_tup), 0)::bigint, coalesce(sum(n_dead_tup), 0)::bigint,
       coalesce(sum(n_tup_upd + n_tup_del), 0)::bigint,
       coalesce(sum(relpages), 0)::bigint * current_setting('block_size')::int,
       date_part('epoch', max(greatest(last_vacuum, last_autovacuum)))
FROM pg_stat_all_tables JOIN pg_class ON oid = relid
WHERE relid = ANY(ARRAY(
    SELECT CAST(:table AS oid) UNION SELECT inhrelid FROM pg_inherits WHERE inhparent = :table
))""")
_WAL_POSITION = text("""
SELECT (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
             ELSE pg_current_wal_insert_lsn() END - '0/0')::bigint""")
_MAX_WAL_SIZE = text("SELECT pg_size_bytes(current_setting('max_wal_size'))")
_MAY_LIST_WAL = text("SELECT has_function_privilege('pg_ls_waldir()', 'EXECUTE')")
_WAL_SIZE = text("SELECT sum(size)::bigint FROM pg_ls_waldir()")
# The server hides `backend_type` for other roles, but only clients have a database and a user.
_CONNECTIONS = text("""
SELECT count(*),
       current_setting('max_connections')::int
       - current_setting('superuser_reserved_connections')::int
       - coalesce(current_setting('reserved_connections', true)::int, 0)
FROM pg_stat_activity
WHERE coalesce(backend_type = 'client backend', datid IS NOT NULL AND usesysid IS NOT NULL)""")


@dataclass(frozen=True)
class Tuples:
    """The server's estimates for the queue's live table."""

    live: int
    dead: int
    died: int
    """How many have ever been updated or deleted."""
    table_bytes: int
    """As of the last vacuum or analyze."""
    vacuumed_at: datetime | None


@dataclass(frozen=True)
class Wal:
    """A figure is `None` if the server refuses to tell it."""

    position: int | None
    """Bytes that the whole server has ever written."""
    max_size: int | None
    """The `max_wal_size` setting, in bytes."""
    size: int | None
    """Bytes on disk. Only members of `pg_monitor` are told."""


@dataclass(frozen=True)
class Connections:
    used: int
    """Clients of the whole server."""
    limit: int
    """The most connections that roles without special rights can have."""


def tuples(connection: Connection, c: QueueColumns) -> Tuples:
    table = connection.scalar(select(TableOid(c.table), func.pg_stat_clear_snapshot()))
    [(live, dead, died, size, vacuumed)] = read_about(connection, _TUPLES, table)
    return Tuples(live, dead, died, size, vacuumed and datetime.fromtimestamp(vacuumed, UTC))


def wal_position(connection: Connection) -> int | None:
    position: int | None = readings.scalar(connection, _WAL_POSITION)
    return position


def wal(connection: Connection) -> Wal:
    may_list = readings.scalar(connection, _MAY_LIST_WAL)
    size = readings.scalar(connection, _WAL_SIZE) if may_list else None
    return Wal(wal_position(connection), readings.scalar(connection, _MAX_WAL_SIZE), size)


def connections(connection: Connection) -> Connections | None:
    # Within a transaction, the server would repeat its first answer.
    connection.execute(select(func.pg_stat_clear_snapshot()))
    rows = readings.read(connection, _CONNECTIONS)
    return Connections(*rows[0]) if rows else None
