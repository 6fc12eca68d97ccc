"""The server's processes, as `pg_stat_activity` shows them.

A backend belongs to the role that logged in, whatever `SET ROLE` it ran. Only roles with that
login's rights, or with `pg_monitor`'s, see its state and times. Its name and its locks are public.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, TextClause, func, select, text

from sqla_queue.db import readings
from sqla_queue.db.expressions import constant
from sqla_queue.db.settings import configured
from sqla_queue.db.transactions import in_transaction

_HAS_LOGINS_RIGHTS = text("SELECT pg_has_role(session_user, 'USAGE')")
_IDLE_SECONDS = text("""
SELECT pid, CASE WHEN starts_with(state, 'idle') AND wait_event = 'ClientRead'
                 THEN date_part('epoch', statement_timestamp() - state_change) ELSE 0 END
FROM pg_catalog.pg_stat_activity WHERE pid = ANY(CAST(:pids AS integer[]))""")

# The server raises an error for a backend that the role may not end, so its rule is repeated here.
_END = """
SELECT rolname, CASE
    WHEN (pg_has_role(usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE'))
     AND (NOT rolsuper OR current_setting('is_superuser')::bool)
    THEN pg_terminate_backend(pid) END, pid
FROM pg_catalog.pg_stat_activity JOIN pg_catalog.pg_roles ON pg_roles.oid = usesysid
WHERE datname = current_database() AND """
_IS_SILENT = "state_change < statement_timestamp() - make_interval(secs => :silent_for)"
_END_LISTENERS = text(f"{_END} application_name = :name AND {_IS_SILENT}")
GOES_BY_NAME = """(starts_with(application_name || ' ', :name || ' ') OR pid IN (
    SELECT pid FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND objsubid = 1
    AND (classid::bigint << 32 | objid::bigint) = hashtextextended(:name, 0)))"""
"""Whether a backend has this name, or the lock of `naming()`. Behind a pooler, a number follows."""
_IS_ABANDONED = f"""{GOES_BY_NAME} AND CASE
    WHEN state IS NULL
    THEN pid IN (SELECT pid FROM pg_catalog.pg_locks WHERE locktype = 'virtualxid')
    ELSE starts_with(state, 'idle in transaction') AND xact_start < :begun_before AND {_IS_SILENT}
END"""
_END_TRANSACTIONS = text(f"{_END} {_IS_ABANDONED}")
_HAS_ABANDONED = text(f"""SELECT EXISTS (
    SELECT FROM pg_catalog.pg_stat_activity
    WHERE datname = current_database() AND {_IS_ABANDONED})""")


class Ending(NamedTuple):
    ended: int
    out_of_reach: set[str]
    """The logins whose backends this one may not end."""


def naming(name: str) -> str:
    """SQL that lets a backend go by `name` although the application has given it another."""
    return (
        f"SELECT pg_advisory_lock_shared(hashtextextended({constant(name)}, 0)) "
        f"WHERE current_setting('application_name') <> {constant(name)}"
    )


@contextmanager
def as_login(connection: Connection) -> Iterator[None]:
    """Undo `SET ROLE` for a block, so that it can see and signal this login's other backends."""
    if connection.scalar(_HAS_LOGINS_RIGHTS):
        yield
        return
    with in_transaction(connection), configured(connection, {"role": "none"}):
        yield


def idle_seconds(connection: Connection, pids: Sequence[int]) -> dict[int, float]:
    """How long each backend has waited for its client. Those that are gone are left out."""
    with as_login(connection):
        rows = readings.read(connection, _IDLE_SECONDS, {"pids": list(pids)})
    return dict.fromkeys(pids, 0.0) if rows is None else {row[0]: row[1] for row in rows}


def terminate(connection: Connection, pid: int) -> None:
    with as_login(connection):
        connection.execute(select(func.pg_terminate_backend(constant(pid))))


def end_deaf_listeners(connection: Connection, name: str, silent_for: float) -> None:
    """End LISTEN connections whose client has stopped reading.

    The server keeps every notification until all listeners have it, so its queue would fill up.
    """
    _end(connection, _END_LISTENERS, {"name": name, "silent_for": silent_for})


def has_abandoned_transactions(
    connection: Connection, name: str, silent_for: float, begun_before: datetime
) -> bool:
    """Whether `end_abandoned_transactions()` would find any."""
    parameters = {"name": name, "silent_for": silent_for, "begun_before": begun_before}
    with as_login(connection):
        return bool(readings.scalar(connection, _HAS_ABANDONED, parameters))


def end_abandoned_transactions(
    connection: Connection, name: str, silent_for: float, begun_before: datetime
) -> Ending:
    """End the open transactions under this name. Where their times are hidden, all are ended."""
    parameters = {"name": name, "silent_for": silent_for, "begun_before": begun_before}
    return _end(connection, _END_TRANSACTIONS, parameters)


def _end(connection: Connection, ending: TextClause, parameters: Mapping[str, Any]) -> Ending:
    """The right to end a backend may be the login's, or that of the role which it has set."""
    rows: list[Any] = []
    with as_login(connection):
        rows += readings.read(connection, ending, parameters) or ()
    if any(is_ended is None for _, is_ended, _ in rows):
        rows += readings.read(connection, ending, parameters) or ()
    ended = {pid for _, is_ended, pid in rows if is_ended}
    return Ending(len(ended), {login for login, is_ended, pid in rows if pid not in ended})
