"""The private names of engines and pools still mean what `internals/engines.py` takes them to."""

import json
from contextlib import closing

import pytest
from sqlalchemy import create_engine, event, exc, text

from sqla_queue.internals import engines


def pid_of(pool):
    with closing(pool.connect()) as connection:
        return connection.driver_connection.info.backend_pid


def test_creation_options_are_those_given(url):
    given = {
        "isolation_level": "SERIALIZABLE",
        "json_serializer": json.dumps,
        "json_deserializer": json.loads,
        "pool_pre_ping": True,
        "pool_recycle": 77,
    }
    assert engines.creation_options(create_engine(url, **given)) == given


def test_connect_arguments_come_from_the_url_and_connect_args(url):
    _, named = engines.connect_arguments(create_engine(url, connect_args={"sslmode": "allow"}))
    assert (named["dbname"], named["sslmode"]) == (url.database, "allow")
    assert engines.connect_arguments(create_engine(url, creator=lambda: None)) is None


def test_a_fixed_pool_connects_as_the_engine_does_and_never_overflows(url):
    engine, connected = create_engine(url, max_overflow=7, pool_timeout=0.01), []
    event.listen(engine, "connect", lambda *_: connected.append(1))
    pool = engines.fixed_pool(engine, 1)
    with closing(pool.connect()), pytest.raises(exc.TimeoutError):
        pool.connect()
    assert (connected, engines.max_overflow(engine.pool)) == ([1], 7)
    pool.dispose()


def test_listeners_are_copied_once(url):
    source, target, seen = create_engine(url), create_engine(url), []
    event.listen(source, "before_cursor_execute", lambda *args: seen.append(args[2]))
    for _ in range(2):
        engines.copy_engine_listeners(source, target)
    with target.connect() as connection:
        connection.execute(text("SELECT 7"))
    assert seen == ["SELECT 7"]
    target.dispose()


def test_sqlalchemys_own_listeners_are_told_from_the_applications(url):
    engine, plain = create_engine(url, isolation_level="SERIALIZABLE"), create_engine(url)
    assert not engines.runs_code_to_connect(engine)
    event.listen(engine, "connect", listener := lambda *_: None)
    assert engines.runs_code_to_connect(engine)
    assert engines.missing_pool_listeners(engine.pool, plain.pool, "connect") == [listener]


def test_an_expired_pool_replaces_its_connections(url):
    engine, entries = create_engine(url), []
    event.listen(engine, "connect", lambda _, entry: entries.append(entry))
    first = pid_of(engine.pool)
    assert (pid_of(engine.pool), engines.pool_of(entries[0])) == (first, engine.pool)
    engines.expire(engine.pool)
    assert pid_of(engine.pool) != first
    engine.dispose()


def test_a_connections_options_are_restored(url):
    engine = create_engine(url, execution_options={"kept": 1})
    with engine.connect() as connection:
        with engines.restoring_options(connection):
            connection.execution_options(kept=2, added=3)
            assert connection.get_execution_options() == {"kept": 2, "added": 3}
        assert connection.get_execution_options() == {"kept": 1}
    engine.dispose()
