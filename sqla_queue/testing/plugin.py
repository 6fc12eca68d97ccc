"""The pytest plugin's fixtures. Nothing starts until a test asks for one."""

from collections.abc import Iterator

import pytest
from sqlalchemy import URL, Connection, Engine, create_engine

from sqla_queue.testing.postgres import temporary_postgres


@pytest.fixture(scope="session")
def postgres_url() -> Iterator[URL]:
    """An empty database on a real PostgreSQL, which is gone after the run."""
    with temporary_postgres(settings={"fsync": "off"}) as url:
        yield url


@pytest.fixture(scope="session")
def postgres_engine(postgres_url: URL) -> Iterator[Engine]:
    """An engine for `postgres_url`."""
    engine = create_engine(postgres_url)
    yield engine
    engine.dispose()


@pytest.fixture
def postgres_connection(postgres_engine: Engine) -> Iterator[Connection]:
    """A connection in a transaction that is rolled back after the test."""
    with postgres_engine.connect() as connection:
        connection.begin()
        yield connection
