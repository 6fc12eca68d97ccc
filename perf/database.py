"""Plain SQL on a trial's database."""

from typing import Any

import psycopg
from sqlalchemy import URL


def dsn(url: URL) -> str:
    """The URL as libpq and asyncpg spell it."""
    return url.set(drivername="postgresql").render_as_string(hide_password=False)


def connect(url: URL) -> psycopg.Connection[Any]:
    return psycopg.connect(dsn(url), autocommit=True)


def execute(url: URL, statement: str) -> None:
    with connect(url) as connection:
        connection.execute(statement)


def scalar(url: URL, query: str) -> Any:
    with connect(url) as connection:
        return connection.execute(query).fetchall()[0][0]


def wal_position(url: URL) -> int:
    """The bytes of write-ahead log that the server has written so far."""
    return int(scalar(url, "SELECT pg_current_wal_insert_lsn() - '0/0'"))
