"""A savepoint that costs an application's transaction little."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Connection

from sqla_queue.db.precompiled import command
from sqla_queue.db.transactions import in_transaction, is_idle


@contextmanager
def savepoint(connection: Connection) -> Iterator[Connection]:
    """Like `begin_nested()`, which compiles two new statements each time.

    That takes twice as long as an INSERT within them. A block that starts the transaction needs no
    savepoint at all, as a rollback then undoes nothing else.
    """
    with (_starting if is_idle(connection) else _nested)(connection):
        yield connection


@contextmanager
def _starting(connection: Connection) -> Iterator[None]:
    try:
        with in_transaction(connection):
            yield
    except BaseException:
        # SQLAlchemy's transaction goes on, and the driver begins anew with the next statement.
        with suppress(connection.dialect.loaded_dbapi.Error):
            if not (connection.invalidated or is_idle(connection)):
                connection.connection.rollback()
        raise


@contextmanager
def _nested(connection: Connection) -> Iterator[None]:
    with in_transaction(connection):
        _run(connection, "SAVEPOINT sqla_queue")
        try:
            yield
        except BaseException:
            if not connection.invalidated:
                command(connection, "ROLLBACK TO SAVEPOINT sqla_queue")
                _run(connection, "RELEASE SAVEPOINT sqla_queue")
            raise
        _run(connection, "RELEASE SAVEPOINT sqla_queue")


def _run(connection: Connection, sql: str) -> None:
    try:
        connection.connection.cursor().execute(sql)
    except connection.dialect.loaded_dbapi.Error:
        # The transaction has failed, so this fails too, and raises as SQLAlchemy does.
        connection.exec_driver_sql(sql)
        raise
