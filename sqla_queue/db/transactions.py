"""Transactions on a connection in autocommit mode, where SQLAlchemy's own do nothing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sqlalchemy import Connection

from sqla_queue.db.precompiled import command

_IDLE = 0  # libpq's PQTRANS_IDLE
_IS_OPEN = "sqla_queue.explicit_transaction"


def is_autocommit(connection: Connection) -> bool:
    return getattr(connection.connection.dbapi_connection, "autocommit", False) is True


def is_idle(connection: Connection) -> bool:
    """Whether the server has no transaction open. Drivers send BEGIN with the first statement."""
    name, driver = connection.dialect.driver, connection.connection.driver_connection
    assert driver
    if name == "asyncpg":
        return not driver.is_in_transaction()
    return name in ("psycopg", "psycopg2") and driver.info.transaction_status == _IDLE


def has_snapshot(isolation_level: str | None) -> bool:
    """Does a transaction at this level see one snapshot from its start to its end?"""
    return (isolation_level or "").upper().replace("_", " ") in ("REPEATABLE READ", "SERIALIZABLE")


def in_transaction(connection: Connection) -> AbstractContextManager[None]:
    """Open a transaction if the connection is in autocommit mode and has none.

    Under autocommit, local settings and locks would end with the statement that took them.
    """
    needs_one = is_autocommit(connection) and _IS_OPEN not in connection.info
    return explicit_transaction(connection) if needs_one else nullcontext()


@contextmanager
def explicit_transaction(connection: Connection, begin: str = "BEGIN") -> Iterator[None]:
    command(connection, begin)
    info = connection.info
    info[_IS_OPEN] = True
    try:
        yield
    except BaseException:
        if not connection.invalidated:
            command(connection, "ROLLBACK")
        raise
    finally:
        info.pop(_IS_OPEN, None)
    command(connection, "COMMIT")
