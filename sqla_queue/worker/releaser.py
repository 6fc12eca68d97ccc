"""A worker's part in releasing the jobs that wait for a serial key or for their parents."""

import time
from typing import Any

from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.sqlstate import is_about_locks
from sqla_queue.jobs.notify import announce_on
from sqla_queue.jobs.signals import release_waiting
from sqla_queue.schema.columns import QueueColumns

_LOCKED_PAUSE = 1.0
_TAKEN_PAUSE = 0.01


class Releaser:
    """Each survey asks `signals.has_signals()`, and calls `release()` if there are any."""

    def __init__(self, c: QueueColumns, database: ServiceConnection) -> None:
        self._columns = c.as_jobs
        self._database = database
        self._release_at = 0.0

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters of `signals.has_signals()`."""
        return {}

    def release(self) -> bool:
        """Act on one batch of signals, and return whether that made progress."""
        c = self._columns
        if c is None or time.monotonic() < self._release_at:
            return False
        try:
            with self._database.transaction() as connection:
                if has_released := release_waiting(connection, c):
                    announce_on(connection, c)
        except DBAPIError as error:
            if not is_about_locks(error):
                raise
            # Somebody has a waiting job locked. That is no reason to stop claiming the others.
            self._release_at = time.monotonic() + _LOCKED_PAUSE
            return False
        return has_released

    def next_try(self, *, has_released: bool) -> float:
        """When to go on with signals that remain: more than a batch, or another worker's."""
        return time.monotonic() + (0 if has_released else _TAKEN_PAUSE)
