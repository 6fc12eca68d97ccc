"""The environment variables that choose a server, and those that would lead away from it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

URL_VARIABLE = "SQLA_QUEUE_DATABASE_URL"
VERSION_VARIABLE = "SQLA_QUEUE_POSTGRES_VERSION"
VERSIONS = range(14, 19)
DRIVER = "postgresql+psycopg"

# Drivers apply these variables even to a complete URL, and no URL option that all drivers accept
# undoes them. So they are unset while a private server runs.
_OVERRIDES = (
    "PGCHANNELBINDING",
    "PGGSSENCMODE",
    "PGHOSTADDR",
    "PGOPTIONS",
    "PGREQUIREAUTH",
    "PGREQUIREPEER",
    "PGREQUIRESSL",
    "PGSERVICE",
    "PGSSLMODE",
    "PGSSLNEGOTIATION",
    "PGSSLROOTCERT",
    "PGTARGETSESSIONATTRS",
)
_hidden: dict[str, str] = {}
_hiders: set[object] = set()
_hiding = threading.Lock()


class PostgresUnavailable(RuntimeError):
    """No throwaway PostgreSQL could be provided. The message names the cause and the fix."""


@contextmanager
def overrides_hidden() -> Iterator[None]:
    """Unset the variables that override a URL, until the last overlapping block has ended."""
    hider = object()
    with _hiding:
        _hiders.add(hider)
        _hidden.update({name: os.environ.pop(name) for name in _OVERRIDES if name in os.environ})
    try:
        yield
    finally:
        with _hiding:
            _hiders.remove(hider)
            if not _hiders:
                os.environ.update(_hidden)
                _hidden.clear()


def requested_version(version: int | None) -> int | None:
    """The major version asked for by the argument or else by the environment, if any."""
    text = _read(VERSION_VARIABLE) if version is None else str(version)
    if not text:
        return None
    if text not in map(str, VERSIONS):
        source = VERSION_VARIABLE if version is None else "version"
        raise PostgresUnavailable(
            f"{source} must be a major version from {VERSIONS[0]} to {VERSIONS[-1]}, not {text!r}."
        )
    return int(text)


def configured_url() -> URL | None:
    """The server that the environment names, as a URL for psycopg."""
    if not (text := _read(URL_VARIABLE)):
        return None
    scheme, separator, rest = text.partition("://")
    try:
        url = make_url(scheme.lower() + separator + rest)
    except (ArgumentError, ValueError):
        url = None
    # An unescaped @ makes a piece of the password pass for the host or the database.
    if (
        url is None
        or url.get_backend_name() not in ("postgres", "postgresql")
        or "@" in f"{url.host}{url.database}"
    ):
        raise PostgresUnavailable(
            f"{URL_VARIABLE} must look like postgresql://user:password@host:port/database, "
            "with any @ in the password written as %40."
        )
    query = dict(url.query)
    if "ssl" in query:  # the spelling of asyncpg and JDBC
        mode = str(query.pop("ssl")).lower()
        query.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode, mode))
    query.pop("prepared_statement_cache_size", None)  # known to asyncpg only
    return url.set(drivername=DRIVER, query=query)


def _read(variable: str) -> str:
    text = os.environ.get(variable, "").strip()
    quoted = text[:1] in ("'", '"') and text.endswith(text[0])
    return text[1:-1].strip() if quoted else text
