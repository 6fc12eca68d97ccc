"""Whatever keeps vacuum from removing dead rows: a backend, a slot or a standby."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, text

from sqla_queue.db import backends, readings
from sqla_queue.db.catalog import Relation

_LOOK_EVERY = 0.05

# Vacuums are left out, as their snapshots keep no rows. A standby that has a replication slot
# appears as that slot.
_OLD_SNAPSHOTS = text("""
SELECT * FROM (
    SELECT CASE WHEN datid IS NULL THEN 'standby' ELSE 'backend' END, pid::text, usename::text,
           nullif(application_name, ''), state,
           greatest(age(backend_xmin), age(backend_xid)) AS age,
           CASE WHEN datid IS NOT NULL
                THEN date_part('epoch', statement_timestamp() - xact_start) END AS seconds
    FROM pg_stat_activity
    WHERE (datname = current_database() OR datid IS NULL) AND usesysid IS NOT NULL
      AND pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    UNION ALL
    SELECT 'slot', slot_name::text, NULL, NULL, CASE WHEN active THEN 'active' ELSE 'inactive' END,
           age(xmin), NULL
    FROM pg_replication_slots
    UNION ALL
    SELECT 'prepared transaction', gid, owner::text, NULL, NULL, age(transaction),
           date_part('epoch', statement_timestamp() - prepared)
    FROM pg_prepared_xacts WHERE database = current_database()
) AS holders
WHERE age > 0 ORDER BY age DESC, seconds DESC NULLS LAST LIMIT 10""")
_SEES_ALL_SESSIONS = text("SELECT pg_has_role('pg_read_all_stats', 'USAGE')")
# The transactions that a concurrent index build waits for, each with its age if that is not hidden.
_IN_THE_WAY = text("""
SELECT DISTINCT virtualtransaction, date_part('epoch', statement_timestamp() - xact_start)
FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE datname = current_database() AND usesysid IS NOT NULL AND pid <> pg_backend_pid()
  AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
  AND (relation = :table OR coalesce(backend_xmin, backend_xid) IS NOT NULL)
UNION ALL
SELECT NULL, date_part('epoch', statement_timestamp() - prepared)
FROM pg_prepared_xacts WHERE database = current_database()""")
_OPEN = text("SELECT virtualtransaction FROM pg_locks WHERE pid <> pg_backend_pid()")


@dataclass(frozen=True)
class OldSnapshot:
    kind: Literal["backend", "standby", "slot", "prepared transaction"]
    name: str
    """A process id, or the name of the slot or transaction."""
    user: str | None
    application: str | None
    state: str | None
    transactions: int
    """How many transactions have begun since the oldest one that it still needs."""
    seconds: float | None
    """How long it has been open, where the server tells."""


def old_snapshots(connection: Connection) -> list[OldSnapshot]:
    """Return the ten oldest, oldest first."""
    with nullcontext() if sees_all_sessions(connection) else backends.as_login(connection):
        return [OldSnapshot(*row) for row in connection.execute(_OLD_SNAPSHOTS)]


def sees_all_sessions(connection: Connection) -> bool:
    return bool(connection.scalar(_SEES_ALL_SESSIONS))


def has_long_transaction(connection: Connection, table: Relation, seconds: float) -> bool:
    """Would a rebuild wait for a transaction that has been open for longer than this?

    The server hides the age of other logins' transactions, so those are watched for that long.
    """
    found = readings.read(connection, _IN_THE_WAY, {"table": table.oid})
    if any(age is not None and age > seconds for _, age in found or ()):
        return True
    if found is None:
        watched = set(connection.scalars(_OPEN))
    else:
        watched = {transaction for transaction, age in found if age is None}
    watch_until = time.monotonic() + seconds
    while watched and time.monotonic() < watch_until:
        time.sleep(_LOOK_EVERY)
        watched &= set(connection.scalars(_OPEN))
    return bool(watched)
