"""Empty databases that last as long as a `with` block, on a running server or a new one."""

import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
from sqlalchemy import URL
from sqlalchemy.dialects.postgresql.psycopg import dialect

from sqla_queue.testing.postgres.environment import (
    URL_VARIABLE,
    VERSIONS,
    PostgresUnavailable,
    configured_url,
    requested_version,
)
from sqla_queue.testing.postgres.guardian import guarded
from sqla_queue.testing.postgres.server import PostgresServer


@contextmanager
def temporary_postgres(
    *, version: int | None = None, settings: Mapping[str, str] | None = None
) -> Iterator[URL]:
    """The URL of an empty database that is gone after the block, even if this process is killed.

    With SQLA_QUEUE_DATABASE_URL set, it is a scratch database on that server, which keeps its own
    configuration: `settings` don't apply. Otherwise it is on a new `PostgresServer`.

    `version`, or else SQLA_QUEUE_POSTGRES_VERSION, asks for a major version from 14 to 18.
    """
    url = configured_url()
    if url is None:
        with PostgresServer(version, settings) as server:
            yield server.url
        return

    _check_version(url, requested_version(version))
    # Windows has no process groups, which `guarded()` needs.
    if sys.platform == "win32":
        with scratch_database(url) as scratch:
            yield scratch
        return

    name = scratch_name()
    with guarded(statement=drop_statement(name), connection_options=connection_options(url)):
        yield create_database(url, name)


def _check_version(url: URL, wanted: int | None) -> None:
    with connect(url) as connection:
        found = connection.info.server_version // 10_000
    if found < VERSIONS[0] or wanted not in (None, found):
        needed = wanted or f"{VERSIONS[0]} or newer"
        raise PostgresUnavailable(
            f"{URL_VARIABLE} leads to PostgreSQL {found}, but version {needed} is needed. "
            "Point it at another server, or unset it to have one started."
        )


def connection_options(url: URL) -> dict[str, Any]:
    """The URL as arguments for `psycopg.connect()`, whichever driver it names."""
    _, options = dialect().create_connect_args(url)  # type: ignore[no-untyped-call]
    return {"connect_timeout": 10, **options}


def connect(url: URL) -> AbstractContextManager[psycopg.Connection[Any]]:
    try:
        return psycopg.connect(**connection_options(url), autocommit=True)
    except psycopg.Error as error:
        reason = str(error).strip()
    # Raised out here because psycopg's frames hold the password, and pytest prints arguments.
    shown = url.difference_update_query(["password", "sslpassword"])
    raise PostgresUnavailable(
        f"Could not connect to {shown}. Check the URL and that the server is running.\n{reason}"
    )


def scratch_name() -> str:
    return f"sqla_queue_scratch_{secrets.token_hex(8)}"


def drop_statement(name: str) -> str:
    return f"DROP DATABASE IF EXISTS {name} WITH (FORCE)"


def create_database(url: URL, name: str) -> URL:
    create = f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'UTF8'"
    with connect(url) as connection:
        try:
            connection.execute(create)
        except psycopg.errors.InvalidParameterValue:  # the server's locale is for another encoding
            connection.execute(f"{create} LOCALE 'C'")
        except psycopg.errors.InsufficientPrivilege:
            role = psycopg.sql.Identifier(connection.info.user).as_string(connection)
            raise PostgresUnavailable(
                f"The role {role} may not create a scratch database. "
                f"Use another role, or run: ALTER ROLE {role} CREATEDB"
            ) from None
        except psycopg.errors.ReadOnlySqlTransaction:
            raise PostgresUnavailable(
                "The server is read-only, so it can't hold a scratch database. Use the primary."
            ) from None
    # A `dbname` in the query would win over the path, and lead back to the original database.
    return url.difference_update_query(["dbname", "database"]).set(database=name)


@contextmanager
def scratch_database(url: URL) -> Iterator[URL]:
    """A new, empty UTF8 database on the URL's server, dropped afterwards even if still in use."""
    name = scratch_name()
    scratch = create_database(url, name)
    try:
        yield scratch
    finally:
        with connect(url) as connection:
            connection.execute(drop_statement(name))
