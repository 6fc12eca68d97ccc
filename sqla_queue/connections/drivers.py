"""What SQLAlchemy doesn't make alike across psycopg, psycopg2 and asyncpg.

`connection` is always what a pool holds: the driver's own, or SQLAlchemy's adapter around it.
"""

import socket
from importlib import import_module
from typing import Any

from sqlalchemy import Connection, Dialect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util import await_only

from sqla_queue.errors import DefinitionError
from sqla_queue.internals import asyncpg

_COMMAND_IN_PROGRESS = 1  # libpq's PQTRANS_ACTIVE


def require_supported(dialect: Dialect) -> None:
    """Everything here is written for three drivers, and would break another's connections."""
    if dialect.driver not in ("psycopg", "psycopg2", "asyncpg"):
        raise DefinitionError(
            f"sqla_queue works with psycopg, psycopg2 and asyncpg, but this engine uses "
            f"{dialect.driver}. Give the queue an engine with a postgresql+psycopg:// URL"
        )
    # An application may have installed asyncpg without our extra, and so without its bound.
    if dialect.driver == "asyncpg":
        installed = import_module("asyncpg").__version__
        if tuple(map(int, installed.split(".")[:2])) < (0, 29):
            raise DefinitionError(f"sqla_queue needs asyncpg 0.29 or later, not {installed}")


def connect_timeout_argument(dialect: Dialect) -> str:
    return "timeout" if dialect.driver == "asyncpg" else "connect_timeout"


def duplicate_socket(dialect: Dialect, connection: Any) -> socket.socket:
    """Return a second handle on a connection's socket. Shutting it down wakes a waiting driver."""
    driver = dialect.get_driver_connection(connection)
    owner = asyncpg.socket_of(driver) if dialect.driver == "asyncpg" else driver
    return socket.socket(fileno=socket.dup(owner.fileno()))


def backend_pid(driver: Any) -> int:
    """The process id that the other end gave when the driver's connection was opened."""
    return int(driver.get_server_pid() if _is_asyncpg(driver) else driver.info.backend_pid)


def is_awaiting_reply(driver: Any) -> bool:
    """Whether a query is under way. This does no I/O, so any thread may ask."""
    if _is_asyncpg(driver):
        return not driver.is_closed() and asyncpg.is_awaiting_reply(driver)
    return not driver.closed and driver.info.transaction_status == _COMMAND_IN_PROGRESS


def _is_asyncpg(driver: Any) -> bool:
    return hasattr(driver, "get_server_pid")


def run_script(connection: Connection, raw: Any, script: str) -> None:
    """Run several statements in one round trip, and fail as `Connection.execute()` would."""
    dialect = connection.dialect
    try:
        # The cursors of asyncpg's adapter prepare their SQL, which allows only one statement.
        if dialect.driver == "asyncpg":
            await_only(raw.driver_connection.execute(script))
        else:
            raw.cursor().execute(script)
    except Exception as error:
        driver = dialect.get_driver_connection(raw)
        if is_lost := bool(driver.is_closed() if dialect.driver == "asyncpg" else driver.closed):
            connection.invalidate(error)
        raise DBAPIError.instance(
            script, None, error, Exception, connection_invalidated=is_lost
        ) from error
    except BaseException:
        # A cancelled task leaves the reply unread, so the connection cannot be used again.
        connection.invalidate()
        raise


def leads_to_pooler(dialect: Dialect, connection: Any) -> bool:
    """Whether the connection goes through a pooler such as PgBouncer.

    A pooler has no one backend for a client, so it makes up the process id that it reports on
    connecting. That id then differs from `pg_backend_pid()`.
    """
    pid = backend_pid(dialect.get_driver_connection(connection))
    query = f"SELECT 1 WHERE pg_backend_pid() = {pid}"
    # asyncpg's own execute() prepares no statement, so it is safe behind a pooler.
    if dialect.driver == "asyncpg":
        return bool(await_only(connection.driver_connection.execute(query)) == "SELECT 0")
    cursor = connection.cursor()
    cursor.execute(query)
    found = cursor.fetchall()
    cursor.close()
    connection.rollback()
    return not found


def stop_preparing(dialect: Dialect, connection: Any) -> None:
    """Turn off named prepared statements on a connection to a pooler.

    Such a statement exists on one backend only, and the next transaction may get another.
    """
    driver = dialect.get_driver_connection(connection)
    if dialect.driver == "psycopg":
        driver.prepare_threshold = None
    elif dialect.driver == "asyncpg":
        asyncpg.stop_preparing(connection)
