"""One connection of the library's own, for one thread."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.util import greenlet_spawn

from sqla_queue.connections import drivers, tracking
from sqla_queue.connections.deadline import Deadline
from sqla_queue.connections.engines import with_own_pool
from sqla_queue.connections.retrying import is_transient
from sqla_queue.db import precompiled
from sqla_queue.db.plans import KEPT_PLANS
from sqla_queue.db.settings import configure
from sqla_queue.db.sqlstate import (
    NO_SUCH_STATEMENT,
    PLAN_IS_OUTDATED,
    QUERY_CANCELED,
    is_about_locks,
    sqlstate,
)
from sqla_queue.db.transactions import explicit_transaction

SETTINGS = {
    **KEPT_PLANS.settings,
    # Positions in the claim index travel as floats.
    "extra_float_digits": "3",
    "lock_timeout": "500ms",
    # A claim's payloads pass through it, and would otherwise spill to a file.
    "work_mem": "32MB",
    "idle_in_transaction_session_timeout": "10s",
}
_SESSION_SETTINGS = {"default_transaction_isolation": "read committed", **tracking.KEEPALIVES}

STATEMENT_TIMEOUT = 2.5
"""Seconds that a statement gets."""
_ANSWER_MARGIN = 0.5
_LONGEST_TIMEOUT = 600.0
_STAYS_LONGER_FOR = 300.0


class ServiceConnection:
    """Connects on first use, and again after the connection is lost. Every wait has a deadline.

    The server ends a statement that takes longer than `timeout`, and later ones get twice as
    long. If not even that answer comes, the fault is the network's, and the socket is cut.
    """

    def __init__(
        self,
        engine: Engine,
        purpose: str,
        *,
        timeout: float = STATEMENT_TIMEOUT,
        settings: Mapping[str, str] | None = None,
        siblings: "list[ServiceConnection] | None" = None,
        on_reconnect: Callable[[], None] | None = None,
    ) -> None:
        tracking.track(engine)
        self._engine = with_own_pool(engine, keep_listeners=False)
        self._settings = {**SETTINGS, "application_name": f"sqla_queue {purpose}"}
        self._settings.update(settings or {})
        self._usual_timeout = self._timeout = timeout
        self._longer_until = math.inf
        self._connection: Connection | None = None
        self._deadline: Deadline | None = None
        self._was_lost = False
        self.is_pooled = False
        """Whether it leads to a pooler. Known inside a block."""
        self._on_reconnect = on_reconnect
        self._siblings = [] if siblings is None else siblings
        self._siblings.append(self)
        self._connected_at = 0.0
        event.listen(self._engine.pool, "connect", self._watch, insert=True)
        event.listen(self._engine, "after_cursor_execute", self._restart_deadline)

    def statement(self) -> AbstractContextManager[Connection]:
        """For statements that need no transaction. Each takes one round trip, if not pooled."""
        if self._connection is not None and not self.is_pooled:
            return self.bare()
        return self._transaction(only_if_pooled=True)

    def transaction(self) -> AbstractContextManager[Connection]:
        return self._transaction(only_if_pooled=False)

    @contextmanager
    def bare(self) -> Iterator[Connection]:
        """Never in a transaction. Behind a pooler, it has no settings and must leave none."""
        try:
            self._restart_deadline()
            yield self._connection or self._connect()
        except BaseException as error:
            self._failed(error)
            raise
        finally:
            if self._deadline:
                self._deadline.lift()
        if time.monotonic() > self._longer_until:
            self._timeout, self._longer_until = self._usual_timeout, math.inf
            self.close()

    def ping(self) -> None:
        """Raise if the connection is half-open, which merely listening would never show."""
        with self.bare() as connection:
            connection.exec_driver_sql("SELECT 1")

    def interrupt(self) -> None:
        """From any thread: make the present wait, or else the next, fail at once."""
        if deadline := self._deadline:
            deadline.cut()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        try:
            if connection is not None:
                connection.invalidate()
                connection.close()
        finally:
            self._unwatch()

    @contextmanager
    def _transaction(self, *, only_if_pooled: bool) -> Iterator[Connection]:
        with self.bare() as connection:
            if only_if_pooled and not self.is_pooled:
                yield connection
                return
            with explicit_transaction(connection, "BEGIN ISOLATION LEVEL READ COMMITTED"):
                if self.is_pooled:  # the next transaction may be another backend's
                    configure(connection, self._timed_settings(), local=True)
                yield connection

    def _connect(self) -> Connection:
        outside = tracking.in_worker.set(True)
        try:
            self._connection = connection = self._engine.connect()
            connection.execution_options(isolation_level="AUTOCOMMIT")
            precompiled.allow(connection)
            self.is_pooled = tracking.is_pooled(connection.connection)
            if not self.is_pooled:
                configure(connection, _SESSION_SETTINGS | self._timed_settings(), local=False)
        except BaseException as error:
            self._failed(error)
            self.close()
            raise
        finally:
            tracking.in_worker.reset(outside)
        if self._was_lost:
            self._was_lost = False
            if self._on_reconnect:
                self._on_reconnect()
        return connection

    def _failed(self, error: BaseException) -> None:
        is_silent = self._deadline is not None and self._deadline.has_passed
        is_broken = self._connection is not None and self._connection.invalidated
        if sqlstate(error) == QUERY_CANCELED:
            self._timeout = max(self._timeout, min(2 * self._timeout, _LONGEST_TIMEOUT))
            self._longer_until = time.monotonic() + _STAYS_LONGER_FOR
            self.close()
        elif sqlstate(error) in (
            NO_SUCH_STATEMENT,
            PLAN_IS_OUTDATED,
        ):  # a new connection prepares it again
            self.close()
        # That includes a read-only server: the same address may lead to the new primary by now.
        elif is_silent or is_broken or (is_transient(error) and not is_about_locks(error)):
            self._was_lost = True
            self.close()
        if is_silent:
            for sibling in self._siblings:
                if sibling._connected_at < time.monotonic() - self._timeout:
                    sibling.interrupt()
            raise TimeoutError(f"The database gave no answer in {self._timeout:g} s") from None

    def _timed_settings(self) -> dict[str, str]:
        return {"statement_timeout": f"{round(self._timeout * 1000)}ms", **self._settings}

    def _watch(self, connection: Any, _: object) -> None:
        self._unwatch()
        self._connected_at = time.monotonic()
        handle = drivers.duplicate_socket(self._engine.dialect, connection)
        self._deadline = Deadline(handle, min(self._timeout, STATEMENT_TIMEOUT) + _ANSWER_MARGIN)

    def _unwatch(self) -> None:
        deadline, self._deadline = self._deadline, None
        if deadline:
            deadline.close()

    def _restart_deadline(self, *_: object) -> None:
        if self._deadline:
            self._deadline.left = self._timeout + _ANSWER_MARGIN


def run_blocking(function: Callable[[], None], *, with_async_driver: bool) -> None:
    """Run synchronous code that uses links, in a thread that has no event loop running."""
    if with_async_driver:
        asyncio.run(greenlet_spawn(function))
    else:
        function()
