"""LISTEN, as the worker and `listen()` both use it, on any of the supported drivers."""

import asyncio
import selectors
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, NamedTuple, cast

from sqlalchemy import Connection

from sqla_queue.connections.hearing import can_hear
from sqla_queue.connections.retrying import is_transient
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.sqlstate import sqlstate

# The server keeps each notification until every listener has read it, so one stuck listener can
# fill that queue. These settings make the server drop a listener whose pings stop.
LISTENING_SETTINGS = MappingProxyType({"idle_session_timeout": "30s", "tcp_user_timeout": "30s"})


class Notification(NamedTuple):
    channel: str
    payload: str


class ListeningConnection:
    """Listens on one of the library's own connections, and notices when that is lost.

    A connection that only listens sends nothing, so it would never learn that the network has
    dropped it. It therefore pings the server every `ping_every` seconds while it waits.
    """

    def __init__(self, database: ServiceConnection, *, ping_every: float) -> None:
        self._database = database
        self._ping_every = ping_every
        self._ping_at = 0.0
        self._receiver: _Receiver | None = None
        self.is_deaf = False
        """Whether `open()` found that LISTEN hears nothing, as behind a transaction pooler."""

    @property
    def is_open(self) -> bool:
        return self._receiver is not None

    def open(self, channels: Iterable[str]) -> None:
        """Connect and listen. If notifications would not arrive, set `is_deaf` and stay closed."""
        with self._database.bare() as connection:
            self._receiver = _Receiver(connection)
        self.is_deaf = self._database.is_pooled and not self._hears_through_proxy(self._receiver)
        if self.is_deaf:
            self._receiver = None
            self._database.close()
            return
        for channel in channels:
            self.listen(channel)
        self._ping_at = time.monotonic() + self._ping_every

    def _hears_through_proxy(self, receiver: "_Receiver") -> bool:
        try:
            if not can_hear(self, lambda s: bool(receiver.wait(s)), self._database.another()):
                return False
        except Exception as error:
            # Some proxies reject LISTEN outright.
            if sqlstate(error) and not is_transient(error):
                return False
            raise
        self._database.keep_backend()
        return True

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """After any error, notifications may have been lost, so the caller must `open()` again."""
        try:
            yield
        except Exception:
            self._receiver = None
            self._database.close()
            raise

    def listen(self, channel: str) -> None:
        assert self._receiver is not None
        with self._database.bare():  # puts a deadline on the statement
            self._receiver.listen(channel)

    def unlisten(self, channel: str) -> None:
        assert self._receiver is not None
        with self._database.bare():
            self._receiver.unlisten(channel)

    def wait(self, timeout: float) -> list[Notification]:
        """Return what has arrived, waiting up to `timeout` seconds if nothing has."""
        assert self._receiver is not None
        if (now := time.monotonic()) >= self._ping_at:
            self._ping_at = now + self._ping_every
            self._database.ping()
        return self._receiver.wait(timeout)


class _Receiver:
    """Receives the notifications of an autocommit connection, in its driver's own way."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._adapter = cast(Any, connection.connection.dbapi_connection)
        self._driver = cast(Any, connection.connection.driver_connection)
        self._dialect = connection.dialect
        self._arrived: list[Notification] = []
        self._has_arrived = asyncio.Event()

    def listen(self, channel: str) -> None:
        if self._dialect.driver == "asyncpg":
            self._adapter.run_async(lambda driver: driver.add_listener(channel, self._collect))
        else:
            self._execute("LISTEN", channel)

    def unlisten(self, channel: str) -> None:
        if self._dialect.driver == "asyncpg":
            self._adapter.run_async(lambda driver: driver.remove_listener(channel, self._collect))
        else:
            self._execute("UNLISTEN", channel)

    def wait(self, timeout: float) -> list[Notification]:
        try:
            return self._wait(timeout)
        except self._dialect.loaded_dbapi.Error as error:
            raise ConnectionError(f"The listening connection was lost: {error}") from None

    def _execute(self, command: str, channel: str) -> None:
        quoted = self._dialect.identifier_preparer.quote_identifier(channel)
        self._connection.exec_driver_sql(f"{command} {quoted}")

    def _wait(self, timeout: float) -> list[Notification]:
        if self._dialect.is_async:
            is_asyncpg = self._dialect.driver == "asyncpg"
            wait = self._wait_asyncpg if is_asyncpg else self._wait_async_psycopg
            arrived: list[Notification] = self._adapter.run_async(lambda _: wait(timeout))
            return arrived
        if self._dialect.driver == "psycopg":
            return _plain(self._driver.notifies(timeout=timeout, stop_after=1))
        return self._wait_psycopg2(timeout)

    def _wait_psycopg2(self, timeout: float) -> list[Notification]:
        if not self._driver.notifies:
            with selectors.DefaultSelector() as selector:
                selector.register(self._driver, selectors.EVENT_READ)
                selector.select(timeout)
        self._driver.poll()
        arrived, self._driver.notifies = self._driver.notifies, []
        return _plain(arrived)

    def _collect(self, _: object, __: int, channel: str, payload: str) -> None:
        self._arrived.append(Notification(channel, payload))
        self._has_arrived.set()

    async def _wait_asyncpg(self, timeout: float) -> list[Notification]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_arrived.wait(), timeout)
        if self._driver.is_closed():
            raise ConnectionError("The listening connection was closed")
        self._has_arrived.clear()
        arrived, self._arrived = self._arrived, []
        return arrived

    async def _wait_async_psycopg(self, timeout: float) -> list[Notification]:
        return _plain([each async for each in self._driver.notifies(timeout=timeout, stop_after=1)])


def _plain(notifications: Iterable[Any]) -> list[Notification]:
    return [Notification(each.channel, each.payload) for each in notifications]
