"""Translating an engine's connection arguments into psycopg's, whatever the engine's driver."""

import inspect
import math
import ssl
from enum import Enum
from typing import Any

from sqlalchemy import Engine

from sqla_queue.connections import trust
from sqla_queue.errors import DefinitionError
from sqla_queue.internals import engines as internals


def arguments_like(engine: Engine, record: Any) -> dict[str, Any]:
    """The arguments of `psycopg.connect()` for the connection that `engine` would make now."""
    # This import is late because an application on another driver may never need psycopg.
    from psycopg import conninfo, pq

    positional, given = _own_arguments(engine, record)
    arguments: dict[str, Any] = {}
    for dsn in filter(None, (*positional, given.get("dsn"), given.get("conninfo"))):
        arguments |= conninfo.conninfo_to_dict(dsn)
    if "database" in given:
        given["dbname"] = given["database"]
    if engine.dialect.driver == "asyncpg":
        given |= _from_asyncpg(engine, given)
    if "prepare_threshold" in given:
        arguments["prepare_threshold"] = given["prepare_threshold"]
    keywords = (option.keyword.decode() for option in pq.Conninfo.parse(b""))
    arguments |= {name: given[name] for name in keywords if given.get(name) is not None}
    if arguments.get("sslrootcert") == "system" and engine.dialect.driver != "psycopg":
        arguments.setdefault("sslmode", "verify-full")
        arguments["sslrootcert"] = trust.system_roots() or "system"
    return arguments


def needs_both_kinds(engine: Engine, reason: str) -> DefinitionError:
    """The error for an async engine that has no sync counterpart, or the reverse."""
    wanted, maker = ("sync", "") if engine.dialect.is_async else ("async", "_async")
    return DefinitionError(
        f"This needs a {wanted} connection, and the queue's engine cannot be copied for that: "
        f"{reason}. Make one with create{maker}_engine() and give the queue both, "
        "as in JobQueue(Job, engine, async_engine)"
    )


def _own_arguments(engine: Engine, record: Any) -> tuple[list[Any], dict[str, Any]]:
    if (arguments := internals.connect_arguments(engine)) is None:
        raise needs_both_kinds(engine, "it has a creator or a pool of its own")
    positional, named = arguments
    # The application's listeners may change the arguments, as when they fetch a fresh password.
    for listener in engine.dialect.dispatch.do_connect:
        if (connection := listener(engine.dialect, record, positional, named)) is not None:
            connection.close()
            raise needs_both_kinds(engine, "a do_connect listener makes its connections")
    if "async_creator_fn" in named:
        raise needs_both_kinds(engine, "it has a creator of its own")
    return positional, named


def _from_asyncpg(engine: Engine, given: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        name: ",".join(map(str, given[name]))
        for name in ("host", "port")
        if isinstance(given.get(name), list | tuple)
    }
    if callable(given.get("password")):
        arguments["password"] = password = given["password"]()
        if inspect.isawaitable(password):
            getattr(password, "close", lambda: None)()
            raise needs_both_kinds(engine, "its password has to be awaited")
    if given.get("timeout"):
        arguments["connect_timeout"] = math.ceil(float(given["timeout"]))
    if 0 in (given.get("statement_cache_size"), given.get("prepared_statement_cache_size")):
        # Applications turn these caches off for a pooler, where psycopg must not prepare either.
        arguments["prepare_threshold"] = None
    if given.get("ssl") is not None:
        arguments |= _tls(engine, given["ssl"])
    settings = dict(given.get("server_settings") or {})
    arguments["application_name"] = settings.pop("application_name", None)
    options = (f"-c {name}={_escaped(value)}" for name, value in settings.items())
    return arguments | {"options": " ".join(options) or None}


def _tls(engine: Engine, setting: Any) -> dict[str, str]:
    if setting is True:
        return {"sslmode": "verify-full", "sslrootcert": "system"}
    if not isinstance(setting, ssl.SSLContext):
        # asyncpg also takes a member of its enum of modes, and "verify_full".
        mode = setting.name if isinstance(setting, Enum) else setting or "disable"
        return {"sslmode": mode.replace("_", "-")}
    if setting.verify_mode == ssl.CERT_NONE:
        return {"sslmode": "require"}
    roots = trust.roots_of(setting)
    if not roots or setting.verify_flags & ssl.VERIFY_CRL_CHECK_LEAF:
        raise needs_both_kinds(engine, "libpq cannot check certificates as its SSLContext does")
    mode = "verify-full" if setting.check_hostname else "verify-ca"
    return {"sslmode": mode, "sslrootcert": roots}


def _escaped(value: object) -> str:
    return str(value).replace("\\", "\\\\").replace(" ", "\\ ")
