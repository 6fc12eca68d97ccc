"""Making a transaction that spans Citus's servers commit as one, and be seen as one.

If a transaction has written on the coordinator and on one node, Citus commits the node and then the
coordinator, and a failure in between keeps half of it. `commit_as_one()` makes it use two-phase
commit instead. The coordinator then commits first, so for a moment a job can be seen without the
rows that came with it. `wait_for_nodes()` lets that moment pass.
"""

import time
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Dialect, event, text
from sqlalchemy.orm import InstanceState

from sqla_queue.db.catalog import run
from sqla_queue.db.citus import is_citus
from sqla_queue.schema.columns import columns_of

_LONGEST_WAIT = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.01

# Citus has no setting for this, but uses two-phase commit after any INSERT ... SELECT that passes
# through the coordinator, even of no rows. A table that is locked already cannot make that wait.
_USE_TWO_PHASES = """
DO $citus$ DECLARE target record; BEGIN
IF pg_current_xact_id_if_assigned() IS NULL OR to_regclass('pg_catalog.pg_dist_partition') IS NULL
THEN RETURN; END IF;
WITH written AS MATERIALIZED (
    SELECT logicalrelid FROM pg_catalog.pg_dist_partition WHERE logicalrelid IN (
        SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'))
SELECT logicalrelid AS name, partkey, has_table_privilege(logicalrelid, 'INSERT') AS may_insert
INTO target FROM pg_catalog.pg_dist_partition WHERE logicalrelid IN (TABLE written)
ORDER BY may_insert DESC LIMIT 1;
IF NOT FOUND THEN RETURN; END IF;
IF NOT target.may_insert THEN
    RAISE insufficient_privilege USING MESSAGE = concat('To commit with its jobs on Citus, ',
        'a transaction that writes to ', target.name, ' needs the INSERT privilege on it');
END IF;
EXECUTE concat('INSERT INTO ', target.name, CASE WHEN target.partkey IS NULL THEN ' SELECT' ELSE
    concat(' (', quote_ident(pg_catalog.column_to_column_name(target.name, target.partkey)),
           ') OVERRIDING SYSTEM VALUE SELECT NULL') END, ' WHERE false');
END $citus$"""

# A transaction keeps the lock on its id until the nodes have committed too. The lock names only
# the id's lower half, so the whole is worked out from its distance to an id that is known.
_FINISHING = text("""
SELECT id FROM pg_locks, pg_snapshot_xmax(pg_current_snapshot()) AS known,
    LATERAL (SELECT known::text::bigint + age(known::xid) - age(transactionid) AS id) AS whole
WHERE CASE WHEN locktype = 'transactionid' AND mode = 'ExclusiveLock' AND granted
    AND pid IN (SELECT pid FROM pg_stat_get_activity(NULL)
                WHERE datid = (SELECT oid FROM pg_database WHERE datname = current_database()))
    THEN pg_xact_status(id::text::xid8) = 'committed' END""")

_watched: WeakSet[Connection] = WeakSet()
_given_up: WeakKeyDictionary[Dialect, set[int]] = WeakKeyDictionary()


def commit_as_one(connection: Connection) -> None:
    """Have this connection's transactions commit on all their servers or on none."""
    if is_citus(connection) and connection not in _watched:
        _watched.add(connection)
        event.listen(connection, "commit", _before_commit)


def commit_queued_row_as_one(_: object, connection: Connection, row: InstanceState[Any]) -> None:
    """The same for a flush that queues a row by its status, without `enqueue()`."""
    if row.dict.get(columns_of(row.class_).status.name) == "pending":
        commit_as_one(connection)


def use_two_phases(connection: Connection) -> None:
    """The same for one transaction that SQLAlchemy doesn't commit. Call it after the last write."""
    if is_citus(connection):
        run(connection, _USE_TWO_PHASES)


def _before_commit(connection: Connection) -> None:
    try:
        use_two_phases(connection)
    except BaseException:
        connection.invalidate()  # SQLAlchemy would not roll the transaction back after this error
        raise


def wait_for_nodes(connection: Connection) -> None:
    """Wait until the nodes show whatever the coordinator has committed by now.

    A node that hangs must not stop all jobs, so no transaction is waited for long, or twice.
    """
    if not is_citus(connection):
        return
    finishing = set(connection.scalars(_FINISHING))
    given_up = _given_up.get(connection.dialect, set()) & finishing
    awaited, pause = finishing - given_up, _FIRST_PAUSE
    give_up_at = time.monotonic() + _LONGEST_WAIT
    while awaited and time.monotonic() < give_up_at:
        run(connection, f"SELECT pg_sleep({pause})")  # on the server, so no event loop is blocked
        awaited &= set(connection.scalars(_FINISHING))
        pause = min(2 * pause, _LONGEST_PAUSE)
    _given_up[connection.dialect] = given_up | awaited
