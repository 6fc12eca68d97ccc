"""A connection that one of the library's own threads keeps for itself, outside any shared pool."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.util import greenlet_spawn

from sqla_queue.connections import drivers, event_loops, tracking
from sqla_queue.connections.deadline import Deadline
from sqla_queue.connections.engines import with_own_pool
from sqla_queue.connections.retrying import is_transient
from sqla_queue.db import precompiled
from sqla_queue.db.citus import look_for_citus
from sqla_queue.db.settings import KEPT_PLANS, configure, send_to_nodes
from sqla_queue.db.sqlstate import (
    NO_SUCH_STATEMENT,
    PLAN_IS_OUTDATED,
    QUERY_CANCELED,
    is_about_locks,
    is_node_away,
    is_rule,
    sqlstate,
)
from sqla_queue.db.transactions import explicit_transaction

SETTINGS = {
    **KEPT_PLANS.settings,
    # A lane's position is sent back to the server as a float, so no digit may be lost.
    "extra_float_digits": "3",
    "lock_timeout": "500ms",
    # A claim holds its jobs' payloads in working memory, and must not spill them to disk.
    "work_mem": "32MB",
    "idle_in_transaction_session_timeout": "10s",
}
_SESSION_SETTINGS = {"default_transaction_isolation": "read committed", **tracking.KEEPALIVES}

STATEMENT_TIMEOUT = 2.5
"""The usual statement timeout, in seconds."""
_ANSWER_MARGIN = 0.5
_LONGEST_TIMEOUT = 600.0
_STAYS_LONGER_FOR = 300.0
"""Seconds after the last slow statement until a doubled timeout goes back to the usual one."""


class ServiceConnection:
    """Connects on first use, and again after the connection is lost. Every wait has a deadline.

    The server ends a statement that takes longer than `timeout`, and later ones get twice as
    long. If not even that answer comes, and no data moves, the socket is cut.

    `siblings` is a list that connections to the same server share, and this one joins it. When one
    of them gets no answer it cuts the others too, so that each need not wait for its own deadline.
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
        self._source = engine
        self._engine = with_own_pool(engine, keep_listeners=False)
        self._settings = {**SETTINGS, "application_name": f"sqla_queue {purpose}"}
        self._settings.update(settings or {})
        self._usual_timeout = self._timeout = timeout
        self._longer_until = math.inf
        self._connection: Connection | None = None
        self._deadline: Deadline | None = None
        self._was_lost = False
        self.is_pooled = False
        """Whether the connection goes through a pooler. This is known once it has connected."""
        self._is_citus = False
        self._on_reconnect = on_reconnect
        self._siblings = [] if siblings is None else siblings
        self._siblings.append(self)
        self._connected_at = 0.0
        event.listen(self._engine.pool, "connect", self._watch, insert=True)
        event.listen(self._engine, "after_cursor_execute", self._restart_deadline)

    def statement(self) -> AbstractContextManager[Connection]:
        """A block for statements that need no transaction, so each takes one round trip.

        Behind a pooler the block is a transaction after all, as settings last only within one. So
        it is on Citus, whose nodes get settings only within one.
        """
        if self._connection is not None and not (self.is_pooled or self._is_citus):
            return self.bare()
        return self._transaction(only_for_settings=True)

    def transaction(self) -> AbstractContextManager[Connection]:
        return self._transaction(only_for_settings=False)

    @contextmanager
    def bare(self) -> Iterator[Connection]:
        """A block that never opens a transaction.

        Behind a pooler our settings do not apply in it, and it must not change any.
        """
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

    def another(self) -> "ServiceConnection":
        """A second connection to the same address, for the caller to close."""
        return ServiceConnection(self._source, "probe")

    def keep_backend(self) -> None:
        """Apply the settings for the whole session, as the proxy has proved to keep its backend."""
        with self.bare() as connection:
            configure(connection, _SESSION_SETTINGS | self._timed_settings(), local=False)

    def interrupt(self) -> None:
        """Fail the current wait for the server, or else the next. Any thread may call this."""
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
    def _transaction(self, *, only_for_settings: bool) -> Iterator[Connection]:
        with self.bare() as connection:
            if only_for_settings and not (self.is_pooled or self._is_citus):
                yield connection
                return
            with explicit_transaction(connection, "BEGIN ISOLATION LEVEL READ COMMITTED"):
                # Each transaction may get another backend, so each needs the settings anew.
                if self.is_pooled:
                    configure(connection, self._timed_settings(), local=True)
                elif self._is_citus:
                    send_to_nodes(connection, self._settings)
                yield connection

    def _connect(self) -> Connection:
        outside = tracking.in_worker.set(True)
        try:
            self._connection = connection = self._engine.connect()
            connection.execution_options(isolation_level="AUTOCOMMIT")
            precompiled.allow(connection)
            self.is_pooled = tracking.is_pooled(connection.connection)
            self._is_citus = look_for_citus(connection)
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
        # A trigger may raise any SQLSTATE, which then says nothing of the connection. Nor does
        # the loss of one of Citus's nodes.
        if (is_rule(error) or (self._is_citus and is_node_away(error))) and not (
            is_silent or is_broken
        ):
            return
        if sqlstate(error) == QUERY_CANCELED:
            self._timeout = max(self._timeout, min(2 * self._timeout, _LONGEST_TIMEOUT))
            self._longer_until = time.monotonic() + _STAYS_LONGER_FOR
            self.close()
        elif sqlstate(error) in (NO_SUCH_STATEMENT, PLAN_IS_OUTDATED):
            # A new connection prepares the statement again.
            self.close()
        # A read-only server counts as lost too: its address may lead to the new primary by now.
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
            self._deadline.restart(self._timeout + _ANSWER_MARGIN)


def run_blocking(function: Callable[[], None], *, with_async_driver: bool) -> None:
    """Run synchronous code that uses service connections, in a thread with no event loop."""
    if with_async_driver:
        with asyncio.Runner(loop_factory=event_loops.new_loop) as runner:
            runner.run(greenlet_spawn(function))
    else:
        function()
