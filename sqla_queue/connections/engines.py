"""Copies of an application's engine: with a pool of their own, or on the other side of async."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from sqlalchemy import AsyncAdaptedQueuePool, Engine, NullPool, QueuePool, create_engine, event
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_queue.connections import tracking
from sqla_queue.connections.libpq import arguments_like, needs_both_kinds
from sqla_queue.schema.install import require_postgresql

_USUAL_CAP = 15
# The modules of listeners that every new engine gets for itself.
_BUILT_IN = (
    *("sqlalchemy.engine.create", "sqlalchemy.engine.default", "sqlalchemy.util.langhelpers"),
    tracking.__name__,
)


def adopt(engine: Engine) -> None:
    """Check an engine that a queue is to use, and start following its connections."""
    require_postgresql(engine.dialect)
    tracking.track(engine)


def with_own_pool(engine: Engine, *, keep_listeners: bool) -> Engine:
    """The same engine with an empty pool. Connections are made, and set up, just as before."""
    copy = Engine(
        engine.pool.recreate(),
        engine.dialect,
        engine.url,
        execution_options=dict(engine.get_execution_options()),
        hide_parameters=True,
    )
    return behaving_like(engine, copy) if keep_listeners else copy


def for_handlers(engine: Engine, *, is_async: bool) -> Engine:
    """An engine whose pool has the cap of `engine`'s, but closes no connection between jobs."""
    adopt(engine)
    pool = engine.pool
    if engine.dialect.is_async != is_async:
        return twin(engine)
    own = with_own_pool(engine, keep_listeners=False)
    if not isinstance(pool, NullPool):  # which leaves the pooling to something like PgBouncer
        own.pool = (AsyncAdaptedQueuePool if is_async else QueuePool)(
            pool._creator,
            pool_size=_cap(engine),
            max_overflow=0,
            timeout=pool.timeout() if isinstance(pool, QueuePool) else 30,
            recycle=pool._recycle,
            pre_ping=pool._pre_ping,
            reset_on_return=pool._reset_on_return,
            dialect=engine.dialect,
            _dispatch=pool.dispatch,
        )
    return own


def behaving_like(engine: Engine, pooled: Engine) -> Engine:
    """The connections of `pooled`, with the options and listeners of `engine`, in transactions."""
    options = dict(engine.get_execution_options())
    level = options.get("isolation_level") or engine.dialect._on_connect_isolation_level
    if level and level.upper() == "AUTOCOMMIT":
        options["isolation_level"] = "READ COMMITTED"
    copy = Engine(
        pooled.pool,
        pooled.dialect,
        pooled.url,
        logging_name=engine.logging_name,
        echo=engine.echo,
        execution_options=options,
        hide_parameters=engine.hide_parameters,
    )
    names: Any = copy.dispatch._event_names
    for name in names:
        for listener in _added(getattr(engine.dispatch, name), getattr(copy.dispatch, name)):
            # Not event.listen(), which would wrap the listener a second time.
            getattr(copy.dispatch, name).for_modify(copy.dispatch).listeners.append(listener)
            copy._has_events = True
    return copy


def twin(engine: Engine) -> Engine:
    """A sync psycopg engine for an async one, or the reverse, that connects in the same way.

    Where that way cannot be carried over, connecting raises a `DefinitionError`.
    """
    dialect, pool = engine.dialect, engine.pool
    settings: dict[str, Any] = {
        "execution_options": engine.get_execution_options(),
        "isolation_level": dialect._on_connect_isolation_level,
        "json_serializer": getattr(dialect, "_json_serializer", None),
        "json_deserializer": getattr(dialect, "_json_deserializer", None),
        "hide_parameters": engine.hide_parameters,
        "pool_pre_ping": pool._pre_ping,
        "pool_recycle": pool._recycle,
    }
    if isinstance(pool, NullPool):
        settings["poolclass"] = NullPool
    else:
        settings |= {"pool_size": _cap(engine), "max_overflow": 0}
    url = engine.url.set(drivername="postgresql+psycopg", query={})
    if dialect.is_async:
        made = create_engine(url, **settings)
    else:
        made = create_async_engine(url, **settings).sync_engine

    @event.listens_for(made, "do_connect")
    def connect_alike(_: object, record: Any, __: object, arguments: dict[str, Any]) -> None:
        for name in arguments.keys() - {"context"}:  # which holds the dialect's type adapters
            del arguments[name]
        arguments.update(arguments_like(engine, record))

    adopt(made)
    # They may set the role or the search path.
    for name in ("connect", "checkout"):
        for listener in _added(getattr(pool.dispatch, name), getattr(made.pool.dispatch, name)):
            is_setup = name == "connect"
            event.listen(
                made.pool, name, partial(_set_up, engine, listener) if is_setup else listener
            )
    return made


def _set_up(engine: Engine, listener: Callable[..., None], connection: Any, record: Any) -> None:
    try:
        listener(connection, record)
    except (AttributeError, TypeError) as error:
        name = getattr(listener, "__name__", "")
        raise needs_both_kinds(engine, f"its connect listener {name} needs its driver") from error


def _added(listeners: Iterable[Any], present: Iterable[Any]) -> list[Any]:
    known = list(present)
    return [
        each
        for each in listeners
        if each not in known and getattr(each, "__module__", None) not in _BUILT_IN
    ]


def _cap(engine: Engine) -> int:
    """The most connections that the engine opens, or zero for no limit."""
    pool = engine.pool
    if not isinstance(pool, QueuePool):
        return _USUAL_CAP
    return 0 if pool._max_overflow < 0 else pool.size() + pool._max_overflow
