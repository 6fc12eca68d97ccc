"""Copies of an application's engine: with a pool of their own, or sync in place of async."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Engine, NullPool, QueuePool, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_queue.connections import drivers, event_loops, tracking
from sqla_queue.connections.libpq import arguments_like, needs_both_kinds
from sqla_queue.internals import engines as internals
from sqla_queue.schema.install import require_postgresql

_USUAL_MOST_CONNECTIONS = 15  # SQLAlchemy's default pool_size and max_overflow together
_NO_CERTIFICATE = re.compile("requires a valid client certificate|alert certificate required")


def adopt(engine: Engine) -> None:
    """Check an engine that a queue is to use, and start following its connections."""
    require_postgresql(engine.dialect)
    drivers.require_supported(engine.dialect)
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
    event_loops.connect_from_any_loop(engine, copy.pool)
    return behaving_like(engine, copy) if keep_listeners else copy


def for_handlers(engine: Engine, *, is_async: bool) -> Engine:
    """Copy an engine for handlers. The pool has the same cap, but keeps its connections open."""
    adopt(engine)
    if engine.dialect.is_async != is_async:
        return counterpart(engine)
    own = with_own_pool(engine, keep_listeners=False)
    # An application that chose NullPool leaves pooling to something like PgBouncer.
    if not isinstance(engine.pool, NullPool):
        own.pool = internals.fixed_pool(engine, _most_connections(engine))
        event_loops.connect_from_any_loop(engine, own.pool)
    return own


def behaving_like(engine: Engine, pooled: Engine, kind: type[Engine] = Engine) -> Engine:
    """Make an engine with the pool of `pooled` and the options and listeners of `engine`.

    A job needs a transaction, so AUTOCOMMIT is replaced with READ COMMITTED.
    """
    options = dict(engine.get_execution_options())
    level = options.get("isolation_level") or internals.creation_options(engine)["isolation_level"]
    if level and level.upper() == "AUTOCOMMIT":
        options["isolation_level"] = "READ COMMITTED"
    copy = kind(
        pooled.pool,
        pooled.dialect,
        pooled.url,
        logging_name=engine.logging_name,
        echo=engine.echo,
        execution_options=options,
        hide_parameters=engine.hide_parameters,
    )
    internals.copy_engine_listeners(engine, copy)
    return copy


def counterpart(engine: Engine) -> Engine:
    """A sync psycopg engine for an async one, or the reverse, that connects in the same way.

    Where that way cannot be carried over, connecting raises a `DefinitionError`.
    """
    settings = internals.creation_options(engine) | {
        "execution_options": engine.get_execution_options(),
        "hide_parameters": engine.hide_parameters,
    }
    if isinstance(engine.pool, NullPool):
        settings["poolclass"] = NullPool
    else:
        settings |= {"pool_size": _most_connections(engine), "max_overflow": 0}
    url = engine.url.set(drivername="postgresql+psycopg", query={})
    if engine.dialect.is_async:
        made = create_engine(url, **settings)
    else:
        made = create_async_engine(url, **settings).sync_engine

    @event.listens_for(made, "do_connect")
    def connect_alike(_: object, record: Any, __: object, arguments: dict[str, Any]) -> None:
        # The "context" argument stays, because it holds the dialect's type adapters.
        for name in arguments.keys() - {"context"}:
            del arguments[name]
        arguments.update(arguments_like(engine, record))

    @event.listens_for(made, "handle_error")
    def explain_missing_certificate(context: ExceptionContext) -> None:
        # An SSLContext does not give its client certificate away.
        is_asyncpg = engine.dialect.driver == "asyncpg"
        if is_asyncpg and _NO_CERTIFICATE.search(str(context.original_exception)):
            raise needs_both_kinds(engine, "libpq cannot use its client certificate")

    adopt(made)
    # The application's pool listeners may set the role or the search path, so they run here too.
    for listener in internals.missing_pool_listeners(engine.pool, made.pool, "connect"):
        event.listen(made.pool, "connect", partial(_set_up, engine, listener))
    for listener in internals.missing_pool_listeners(engine.pool, made.pool, "checkout"):
        event.listen(made.pool, "checkout", listener)
    return made


def _set_up(engine: Engine, listener: Callable[..., None], connection: Any, record: Any) -> None:
    try:
        listener(connection, record)
    except (AttributeError, TypeError) as error:
        name = getattr(listener, "__name__", "")
        raise needs_both_kinds(engine, f"its connect listener {name} needs its driver") from error


def _most_connections(engine: Engine) -> int:
    """Return how many connections the engine's pool allows, or zero if it has no limit."""
    pool = engine.pool
    if not isinstance(pool, QueuePool):
        return _USUAL_MOST_CONNECTIONS
    overflow = internals.max_overflow(pool)
    return 0 if overflow < 0 else pool.size() + overflow
