"""Following the connections of an application's engine, and of the copies made of it."""

import os
import secrets
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Dialect, Engine, Pool, event
from sqlalchemy.pool import ConnectionPoolEntry, PoolProxiedConnection

from sqla_queue.connections import drivers, event_loops
from sqla_queue.connections.deadline import cut
from sqla_queue.internals import engines as internals

CONNECT_TIMEOUT = 3

in_worker: ContextVar[bool] = ContextVar("sqla_queue.in_worker", default=False)
"""True in a worker's threads and handlers, whose waits on a connection all have a deadline."""

KEEPALIVES = {
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}
"""These make the server drop a client whose host is gone, which releases that client's locks."""

_IS_POOLED = "sqla_queue.is_pooled"
_IS_WORKERS = "sqla_queue.is_workers"
# A random tag tells processes apart in containers, where all may have the same process id.
_RUN = secrets.token_hex(4)
_engines: WeakSet[Engine] = WeakSet()
# The inner mapping stands in for a WeakSet, which another thread could not copy atomically.
_entries: WeakKeyDictionary[Dialect, WeakKeyDictionary[ConnectionPoolEntry, None]]
_entries = WeakKeyDictionary()
_inherited_pools: list[Pool] = []


class _OurTimeout(int):
    """Marks a connect timeout as our default, to tell it from one that the application set."""


def track(engine: Engine) -> None:
    """Make an engine fit for poolers and for fork(). Calling it again changes nothing."""
    dialect = engine.dialect
    _engines.add(engine)
    if dialect in _entries:
        return
    entries = _entries[dialect] = WeakKeyDictionary()

    def on_connect(connection: Any, entry: ConnectionPoolEntry) -> None:
        entry.info[_IS_POOLED] = drivers.leads_to_pooler(dialect, connection)
        if is_pooled(entry):
            drivers.stop_preparing(dialect, connection)
        entries[entry] = None
        event_loops.note_home(dialect)

    def on_checkout(connection: Any, entry: ConnectionPoolEntry, _: object) -> None:
        info = entry.info
        if _IS_POOLED not in info:  # it was opened before the engine was tracked
            on_connect(connection, entry)
        info[_IS_WORKERS] = in_worker.get()

    event.listen(engine, "do_connect", _limit_connecting, insert=True)
    event.listen(engine.pool, "connect", on_connect, insert=True)
    event.listen(engine.pool, "checkout", on_checkout, insert=True)


def is_pooled(connection: ConnectionPoolEntry | PoolProxiedConnection) -> bool:
    """Whether the connection leads to a pooler, such as PgBouncer, rather than to PostgreSQL."""
    return bool(connection.info.get(_IS_POOLED))


def direct_connections(dialect: Dialect) -> list[Any]:
    """Those connections of an engine and its copies that a worker took, and that use no pooler."""
    taken = (entry for entry in _entries_of(dialect) if entry.info.get(_IS_WORKERS))
    connections = [entry.dbapi_connection for entry in taken if not is_pooled(entry)]
    return [connection for connection in connections if connection is not None]


def application_name() -> str:
    """The `application_name` of handlers' connections, unless the application sets its own."""
    return f"sqla_queue handler {os.getpid()} {_RUN}"


def expire_pool(engine: Engine) -> None:
    """Have each connection now in the engine's pool replaced when it is next checked out."""
    internals.expire(engine.pool)
    # asyncpg's close() would hang on a half-open connection, so idle sockets are cut first.
    if engine.dialect.driver == "asyncpg":
        for entry in _entries_of(engine.dialect):
            if internals.pool_of(entry) is engine.pool and not entry.in_use:
                with (
                    suppress(AttributeError, OSError),  # if it is closed
                    drivers.duplicate_socket(engine.dialect, entry.dbapi_connection) as handle,
                ):
                    cut(handle)


def _entries_of(dialect: Dialect) -> list[ConnectionPoolEntry]:
    return [entry for reference in _entries[dialect].keyrefs() if (entry := reference())]


def _limit_connecting(dialect: Dialect, _: object, __: object, arguments: dict[str, Any]) -> None:
    name = drivers.connect_timeout_argument(dialect)
    if in_worker.get():
        if "PGCONNECT_TIMEOUT" not in os.environ:
            arguments.setdefault(name, _OurTimeout(CONNECT_TIMEOUT))
    elif isinstance(arguments.get(name), _OurTimeout):
        # Older SQLAlchemy reuses this dict, which would pass our timeout on to the application.
        arguments.pop(name, None)


def _after_fork() -> None:
    for engine in _engines:
        # The old pool is kept alive, as closing its connections would end the parent's sessions.
        _inherited_pools.append(engine.pool)
        engine.pool = engine.pool.recreate()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
