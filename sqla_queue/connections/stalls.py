"""Finding an application's connections that wait for an answer that will never come.

A handler's query may rightly take hours, so time alone proves nothing. But if the client is still
waiting while the server has long had nothing to do for it, the connection is half-open.
"""

import selectors
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Dialect

from sqla_queue.connections import drivers, tracking
from sqla_queue.connections.deadline import cut
from sqla_queue.connections.retrying import logger
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db import backends

_LOOK_EVERY = 0.5
_LOOKS = 7


class _Waiter(NamedTuple):
    dialect: Dialect
    connection: Any
    since: float
    looks: int


class StallWatch:
    """A periodic call that cuts half-open connections, so that their handlers get an error."""

    def __init__(self, dialects: Collection[Dialect]) -> None:
        self._dialects = dialects
        self._waiters: dict[int, _Waiter] = {}

    def __call__(self, database: ServiceConnection) -> float:
        now, before, self._waiters = time.monotonic(), self._waiters, {}
        for dialect in self._dialects:
            for connection in tracking.direct_connections(dialect):
                if pid := _waiting_pid(dialect, connection):
                    seen = before.get(pid) or _Waiter(dialect, connection, now, 0)
                    self._waiters[pid] = seen._replace(looks=seen.looks + 1)
        if long_waits := [pid for pid, each in self._waiters.items() if each.looks >= _LOOKS]:
            self._examine(database, long_waits)
        return _LOOK_EVERY

    def _examine(self, database: ServiceConnection, pids: list[int]) -> None:
        with database.statement() as connection:
            idle = backends.idle_seconds(connection, pids)
            for pid in pids:
                waiter = self._waiters.pop(pid)
                is_forgotten = pid not in idle or idle[pid] >= time.monotonic() - waiter.since - 1
                if is_forgotten and _cut_if_silent(waiter):
                    logger.warning("Closed a connection whose answer never came (backend %d)", pid)
                    # The backend still exists, and its open transaction may hold locks.
                    if pid in idle:
                        backends.terminate(connection, pid)


def _waiting_pid(dialect: Dialect, connection: Any) -> int | None:
    try:
        driver = dialect.get_driver_connection(connection)
        return drivers.backend_pid(driver) if drivers.is_awaiting_reply(driver) else None
    except Exception:
        # The thread that owns the connection may have just closed it.
        return None


def _cut_if_silent(waiter: _Waiter) -> bool:
    if not _waiting_pid(waiter.dialect, waiter.connection):
        return False
    handle = drivers.duplicate_socket(waiter.dialect, waiter.connection)
    with handle, selectors.DefaultSelector() as selector:
        selector.register(handle, selectors.EVENT_READ | selectors.EVENT_WRITE)
        # A socket that has data to read, or cannot take more to send, is only slow.
        if [ready for _, ready in selector.select(0)] != [selectors.EVENT_WRITE]:
            return False
        cut(handle)
    return True
