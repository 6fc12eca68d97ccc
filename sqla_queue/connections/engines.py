"""Copies of an application's engine: with a pool of their own, or on the other side of async."""

from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Dialect, Engine, create_engine, event
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_queue.schema.install import require_postgresql

# Each engine has a dialect of its own, which its `execution_options()` copies share.
_connect_arguments: WeakKeyDictionary[Dialect, dict[str, Any]] = WeakKeyDictionary()


def adopt(engine: Engine) -> None:
    """Check an application's engine, and start noting how it connects."""
    require_postgresql(engine.dialect)
    if engine.dialect not in _connect_arguments:
        _connect_arguments[engine.dialect] = {}
        event.listen(engine, "do_connect", _note_arguments)


def with_own_pool(engine: Engine, *, keep_listeners: bool) -> Engine:
    """The same engine with an empty pool. Connections are made, and set up, just as before."""
    options = dict(engine.get_execution_options())
    copy = Engine(
        engine.pool.recreate(),
        engine.dialect,
        engine.url,
        echo=keep_listeners and engine.echo,
        execution_options=options,
        hide_parameters=engine.hide_parameters or not keep_listeners,
    )
    if keep_listeners:
        copy.dispatch = copy.dispatch._join(engine.dispatch)
        copy._has_events = engine._has_events
    return copy


def twin(engine: Engine, search_path: str) -> Engine:
    """A sync psycopg engine for an async one, or the reverse, to the same database."""
    arguments = _libpq_arguments(engine)
    escaped = search_path.replace("\\", "\\\\").replace(" ", "\\ ")
    if escaped != '"$user",\\ public':  # perhaps set by a listener, which cannot be carried over
        arguments["options"] = f"{arguments.get('options', '')} -c search_path={escaped}"
    url = engine.url.set(drivername="postgresql+psycopg", query={})
    settings: dict[str, Any] = {
        "connect_args": arguments,
        "execution_options": engine.get_execution_options(),
        "isolation_level": engine.dialect.default_isolation_level,
        "json_serializer": getattr(engine.dialect, "_json_serializer", None),
        "json_deserializer": getattr(engine.dialect, "_json_deserializer", None),
        "hide_parameters": engine.hide_parameters,
    }
    if engine.dialect.is_async:
        made = create_engine(url, **settings)
    else:
        made = create_async_engine(url, **settings).sync_engine
    adopt(made)
    return made


def transactional(engine: Engine) -> Engine:
    """`engine`, unless it autocommits: then the same with transactions."""
    level = engine.get_execution_options().get("isolation_level")
    if (level or engine.dialect._on_connect_isolation_level) == "AUTOCOMMIT":
        return engine.execution_options(isolation_level="READ COMMITTED")
    return engine


def _note_arguments(dialect: Dialect, _: object, __: object, arguments: dict[str, Any]) -> None:
    _connect_arguments[dialect] = arguments


def _libpq_arguments(engine: Engine) -> dict[str, Any]:
    arguments = dict(_connect_arguments.get(engine.dialect, {}))
    if "database" in arguments:
        arguments["dbname"] = arguments.pop("database")
    if engine.dialect.driver != "asyncpg":
        return {name: value for name, value in arguments.items() if isinstance(value, str | int)}
    kept = {
        name: ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        for name, value in arguments.items()
        if name in ("host", "port", "user", "password", "dbname", "target_session_attrs")
    }
    if ssl := arguments.get("ssl"):
        # An SSLContext cannot be carried over, so err on the strict side.
        kept["sslmode"] = ssl if isinstance(ssl, str) else "verify-full"
    if settings := arguments.get("server_settings"):
        escaped = {name: str(value).replace(" ", "\\ ") for name, value in settings.items()}
        kept["options"] = " ".join(f"-c {name}={value}" for name, value in escaped.items())
    return kept
