"""Finding an application's connections that wait for an answer that will never come.

A handler's query may rightly take hours, so time alone proves nothing. But if the client is still
waiting while the server has long had nothing to do for it, the connection is half-open.
"""

import selectors
import socket
import time
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

from sqlalchemy import Dialect

from sqla_queue.connections import drivers, tracking
from sqla_queue.connections.deadline import cut
from sqla_queue.connections.retrying import logger
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.connections.traffic import moving
from sqla_queue.db import backends

_LOOK_EVERY = 0.5
_LOOKS = 7
"""The server is asked about a connection once it has been found waiting this often in a row."""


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
        waiters, now = {pid: self._waiters.pop(pid) for pid in pids}, time.monotonic()
        forgotten = {
            pid: waiter
            for pid, waiter in waiters.items()
            if pid not in idle or idle[pid] >= now - waiter.since - 1
        }
        for pid in _cut_silent(forgotten) if forgotten else ():
            logger.warning("Closed a connection whose answer never came (backend %d)", pid)
            # The backend still exists, and its open transaction may hold locks.
            if pid in idle:
                with database.statement() as connection:
                    backends.terminate(connection, pid)


def _waiting_pid(dialect: Dialect, connection: Any) -> int | None:
    try:
        driver = dialect.get_driver_connection(connection)
        return drivers.backend_pid(driver) if drivers.is_awaiting_reply(driver) else None
    except Exception:
        # The thread that owns the connection may have just closed it.
        return None


def _cut_silent(waiters: dict[int, _Waiter]) -> list[int]:
    """Cut the connections on which no data moves, and return their process ids.

    An idle backend is no proof: it may have sent a long reply that is still arriving.
    """
    with ExitStack() as stack:
        handles = {
            pid: stack.enter_context(drivers.duplicate_socket(each.dialect, each.connection))
            for pid, each in waiters.items()
            if _waiting_pid(each.dialect, each.connection)
        }
        slow = moving(handles.values(), _LOOK_EVERY)
        silent = [
            pid
            for pid, handle in handles.items()
            if handle not in slow
            and _can_send(handle)
            and _waiting_pid(waiters[pid].dialect, waiters[pid].connection)
        ]
        for pid in silent:
            cut(handles[pid])
    return silent


def _can_send(handle: socket.socket) -> bool:
    """A socket that cannot take more to send is only slow."""
    with selectors.DefaultSelector() as selector:
        selector.register(handle, selectors.EVENT_WRITE)
        return bool(selector.select(0))
