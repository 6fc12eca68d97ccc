"""Deadlines and reconnects of the library's own connections, on each driver."""

import time
from contextlib import closing

import pytest
from sqlalchemy import Integer, bindparam, select, text
from sqlalchemy.exc import DBAPIError

from sqla_queue.connections import tracking
from sqla_queue.connections.retrying import brief, is_transient
from sqla_queue.connections.service_connection import ServiceConnection, run_blocking
from sqla_queue.db.expressions import constant
from sqla_queue.db.precompiled import fetch
from sqla_queue.db.sqlstate import is_refusal


@pytest.fixture
def with_database(make_queue, proxy, driver):
    def with_database(use, **options):
        engine = make_queue(proxy.url, driver)._definition.binds.engine

        def main():
            with closing(ServiceConnection(engine, "test", **options)) as database:
                use(database)

        run_blocking(main, with_async_driver=engine.dialect.is_async)

    return with_database


def ask(database, query="SELECT pg_backend_pid()"):
    with database.statement() as connection:
        return connection.scalar(text(query))


def test_half_open_connection_is_given_up_and_replaced(with_database, proxy):
    def use(database):
        first = ask(database)
        proxy.stall()
        with pytest.raises(TimeoutError, match="no answer"):
            ask(database)
        assert ask(database) != first

    with_database(use, timeout=0.3)


@pytest.mark.slow
def test_connecting_to_a_silent_host_has_a_deadline(with_database, proxy):
    def use(database):
        proxy.stall(new_too=True)
        with pytest.raises((DBAPIError, TimeoutError)) as raised:
            ask(database)
        assert is_transient(raised.value)
        proxy.restore()
        assert ask(database)

    with_database(use)


def test_statement_that_is_only_slow_gets_more_time(with_database):
    def use(database):
        with pytest.raises(DBAPIError, match="statement timeout"):
            ask(database, "SELECT 1 FROM pg_sleep(0.31)")
        assert ask(database, "SHOW statement_timeout") == "600ms"

    with_database(use, timeout=0.3)


@pytest.mark.slow
def test_deadline_is_for_each_statement_and_not_for_idle_time(with_database):
    def use(database):
        first = ask(database)
        with database.transaction() as connection:
            for _ in range(12):
                connection.execute(text("SELECT pg_sleep(0.2)"))
        time.sleep(2)
        assert ask(database) == first

    with_database(use, timeout=1)


def test_applications_own_connections_get_no_deadline(app):
    with (
        closing(ServiceConnection(app.engine, "test")) as database,
        database.statement() as connection,
    ):
        assert f"connect_timeout={tracking.CONNECT_TIMEOUT}" in _dsn(connection)
    app.engine.dispose()
    with app.engine.connect() as connection:
        assert "connect_timeout" not in _dsn(connection)


def _dsn(connection):
    driver = connection.connection.driver_connection
    return driver.dsn if connection.dialect.driver == "psycopg2" else driver.info.dsn


def test_password_with_an_unescaped_at_sign_stays_out_of_the_log():
    error = OSError("failed to resolve host 'ter2@db': Name or service not known")

    assert brief(error) == "failed to resolve host '***@db': Name or service not known"


def test_password_in_a_connection_string_stays_out_of_the_log():
    assert brief(OSError("bad dsn: host=db password=hunter2")) == "bad dsn: host=db password=***"


def test_kept_statements_outlast_a_rollback_and_fail_like_any_other(with_database):
    quotient = select(constant(6) // bindparam("divisor", type_=Integer))

    def divide(database, divisor):
        with database.transaction() as connection:
            return fetch(connection, quotient, {"divisor": divisor})[0][0]

    def use(database):
        for _ in range(8):  # by then psycopg has prepared BEGIN, and deallocates on a rollback
            assert divide(database, 2) == 3
        with pytest.raises(DBAPIError) as raised:
            divide(database, 0)
        assert is_refusal(raised.value)
        assert divide(database, 3) == 2

    with_database(use)
