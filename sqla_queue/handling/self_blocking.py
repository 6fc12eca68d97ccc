"""Finding a handler that waits, on a second connection, for a lock that its own ctx.session holds.

PostgreSQL sees no deadlock there, because it doesn't know that the two connections are one job's.
"""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Pool, event, text

from sqla_queue.connections import drivers
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db import backends, citus, readings
from sqla_queue.errors import TransactionError
from sqla_queue.handling.environment import ConnectionUse, current_transaction
from sqla_queue.handling.transaction import JobTransaction

_LOOK_EVERY = 0.5
_CHAINS = """
    WITH RECURSIVE waits AS (
        SELECT pid, holder, extract(epoch FROM statement_timestamp() - query_start) AS seconds
        FROM {}
    ), chains AS (
        SELECT * FROM waits
        UNION
        SELECT chains.pid, waits.holder, chains.seconds
        FROM chains JOIN waits ON waits.pid = chains.holder
    )
    SELECT chains.pid, holder, application_name, CAST(seconds AS float8) AS seconds
    FROM chains JOIN pg_catalog.pg_stat_activity AS activity ON activity.pid = holder
"""
_WAITS = """pg_catalog.pg_stat_activity, unnest(pg_blocking_pids(pid)) AS holder
    WHERE wait_event_type = 'Lock' AND datname = current_database()"""
# Citus names a wait on any node by the processes of the coordinator that it is on behalf of.
_WAITS_ON_CITUS = """pg_catalog.citus_lock_waits, citus_pid_for_gpid(blocking_gpid) AS holder,
    pg_catalog.pg_stat_activity WHERE pid = citus_pid_for_gpid(waiting_gpid)"""
_BLOCKED, _BLOCKED_ON_CITUS = (text(_CHAINS.format(each)) for each in (_WAITS, _WAITS_ON_CITUS))
_CANCEL = text("SELECT pg_cancel_backend(CAST(:pid AS integer))")  # Citus adds one for bigint


class SelfBlockWatch:
    """Cancels such a handler's waiting statement, and has its job fail with the cause."""

    def __init__(self, connection_use: ConnectionUse) -> None:
        self._connection_use = connection_use
        self._looks: dict[tuple[JobTransaction, int], int] = {}
        # The second connection may come from any engine, so all pools are followed.
        if not event.contains(Pool, "checkout", _note_checkout):
            event.listen(Pool, "checkout", _note_checkout)

    def __call__(self, database: ServiceConnection) -> float:
        connected = list(self._connection_use.connected)
        waits = [(each, pid) for each in connected for pid in _waiting(each)]
        self._looks = {wait: self._looks.get(wait, 0) + 1 for wait in waits}
        if suspects := {wait: looks for wait, looks in self._looks.items() if looks > 1}:
            with database.statement() as connection, backends.as_login(connection):
                question = _BLOCKED_ON_CITUS if citus.has_extension(connection) else _BLOCKED
                blocked = readings.read(connection, question) or ()
                for (transaction, pid), looks in suspects.items():
                    _examine(connection, transaction, pid, looks * _LOOK_EVERY, blocked)
        return _LOOK_EVERY


def _examine(
    connection: Connection,
    transaction: JobTransaction,
    pid: int,
    waited: float,
    blocked: Iterable[Any],
) -> None:
    for guard in list(transaction.guards):
        for wait in blocked:
            if guard.backend_name:
                # A pooler makes process ids up, so the waiter is known by when it began to wait.
                is_it = wait.application_name == guard.backend_name
                is_it &= abs(wait.seconds - waited) <= 2 * _LOOK_EVERY
            else:
                is_it = (wait.pid, wait.holder) == (pid, _pid(guard.raw))
            if is_it:
                transaction.fail_with(
                    TransactionError(
                        "The handler waited for itself: it used a second session or connection "
                        "on a row that ctx.session had locked, by a flush or through Locked[...]. "
                        "Write that row through ctx.session, with commits=True if the write must "
                        "outlast a failure"
                    )
                )
                connection.execute(_CANCEL, {"pid": wait.pid})
                return


def _waiting(transaction: JobTransaction) -> list[int]:
    """The job's other connections that wait for an answer."""
    own, pids = {id(guard.raw) for guard in list(transaction.guards)}, []
    for raw in (reference() for reference in transaction.checkouts):
        with suppress(Exception):  # it is closed by now, or leads to another kind of database
            if id(raw) not in own and drivers.is_awaiting_reply(raw.driver_connection):
                pids.append(drivers.backend_pid(raw.driver_connection))
    return pids


def _pid(raw: Any) -> int | None:
    with suppress(Exception):
        return drivers.backend_pid(raw.driver_connection)
    return None


def _note_checkout(_: object, __: object, raw: Any) -> None:
    if transaction := current_transaction.get():
        alive = [each for each in transaction.checkouts if each()]
        transaction.checkouts = [*alive, weakref.ref(raw)]
