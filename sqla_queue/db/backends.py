"""The server's processes, as `pg_stat_activity` shows them."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Connection, Integer, case, column, func, select, table

from sqla_queue.db.expressions import NOW, Condition, constant, epoch, from_now

_ACTIVITY = table(
    "pg_stat_activity",
    column("pid", Integer),
    *map(column, ["datname", "usename", "application_name"]),
    *map(column, ["state", "state_change", "xact_start", "wait_event"]),
    schema="pg_catalog",
).c


def idle_seconds(connection: Connection, pids: Sequence[int]) -> dict[int, float]:
    """How long each backend has waited for its client. Those that are gone are left out."""
    waits_for_client = _ACTIVITY.wait_event == constant("ClientRead")
    is_idle = _ACTIVITY.state.startswith("idle") & waits_for_client
    seconds = case((is_idle, epoch(NOW - _ACTIVITY.state_change)), else_=constant(0))
    rows = connection.execute(select(_ACTIVITY.pid, seconds).where(_ACTIVITY.pid.in_(pids)))
    return {row[0]: row[1] for row in rows}


def terminate(connection: Connection, pid: int) -> None:
    connection.execute(select(func.pg_terminate_backend(constant(pid))))


def end_deaf_listeners(connection: Connection, name: str, silent_for: float) -> None:
    """End LISTEN connections whose client has stopped reading.

    The server keeps every notification until all listeners have it, so its queue would fill up.
    """
    _end_silent(connection, name, silent_for)


def end_abandoned_transactions(
    connection: Connection, name: str, silent_for: float, begun_before: datetime
) -> int:
    is_open = _ACTIVITY.state.startswith("idle in transaction")
    return _end_silent(connection, name, silent_for, is_open, _ACTIVITY.xact_start < begun_before)


def _end_silent(connection: Connection, name: str, silent_for: float, *where: Condition) -> int:
    ending = select(func.pg_terminate_backend(_ACTIVITY.pid)).where(
        _ACTIVITY.application_name == name,
        _ACTIVITY.datname == func.current_database(),
        _ACTIVITY.usename == func.current_user(),
        _ACTIVITY.state_change < from_now(-silent_for),
        *where,
    )
    return len(connection.execute(ending).all())
