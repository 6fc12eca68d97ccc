"""An engine has no public way to be copied, or to say what `create_engine()` was given."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import AsyncAdaptedQueuePool, Connection, Engine, Pool, QueuePool
from sqlalchemy.pool import ConnectionPoolEntry

# The modules of listeners that every engine of ours gets for itself.
_BUILT_IN = (
    "sqlalchemy.engine.create",
    "sqlalchemy.engine.default",
    "sqlalchemy.util.langhelpers",
    "sqla_queue.",
)


def creation_options(engine: Engine) -> dict[str, Any]:
    """The arguments of `create_engine()` that only the dialect or the pool remembers."""
    dialect, pool = engine.dialect, engine.pool
    return {
        "isolation_level": dialect._on_connect_isolation_level,
        "json_serializer": getattr(dialect, "_json_serializer", None),
        "json_deserializer": getattr(dialect, "_json_deserializer", None),
        "pool_pre_ping": pool._pre_ping,
        "pool_recycle": pool._recycle,
    }


def connect_arguments(engine: Engine) -> tuple[list[Any], dict[str, Any]] | None:
    """What the URL and `connect_args` came to, or `None` if it has a creator of its own."""
    creator = engine.pool._creator
    if getattr(creator, "__qualname__", "") != "create_engine.<locals>.connect":
        return None
    kept = inspect.getclosurevars(creator).nonlocals
    return list(kept.get("cargs_tup") or kept.get("cargs", ())), dict(kept["cparams"])


def max_overflow(pool: QueuePool) -> int:
    return pool._max_overflow


def fixed_pool(engine: Engine, size: int) -> QueuePool:
    """Like `engine.pool.recreate()`, but with room for `size` connections and no overflow."""
    pool = engine.pool
    return (AsyncAdaptedQueuePool if engine.dialect.is_async else QueuePool)(
        pool._creator,
        pool_size=size,
        max_overflow=0,
        timeout=pool.timeout() if isinstance(pool, QueuePool) else 30,
        recycle=pool._recycle,
        pre_ping=pool._pre_ping,
        reset_on_return=pool._reset_on_return,
        dialect=engine.dialect,
        _dispatch=pool.dispatch,
    )


def copy_engine_listeners(source: Engine, target: Engine) -> None:
    names: Any = target.dispatch._event_names
    for name in names:
        for listener in _missing(getattr(source.dispatch, name), getattr(target.dispatch, name)):
            # Not event.listen(), which would wrap the listener a second time.
            getattr(target.dispatch, name).for_modify(target.dispatch).listeners.append(listener)
            target._has_events = True


def missing_pool_listeners(source: Pool, target: Pool, name: str) -> list[Callable[..., None]]:
    """The application's listeners for the event `name` that `source` has and `target` lacks."""
    return _missing(getattr(source.dispatch, name), getattr(target.dispatch, name))


def runs_code_to_connect(engine: Engine) -> bool:
    """May the application have run statements on a connection before it is checked out?"""
    listeners = [*engine.dialect.dispatch.do_connect, *engine.dispatch.engine_connect]
    for name in ("first_connect", "connect", "checkout"):
        listeners += getattr(engine.pool.dispatch, name)
    arguments = connect_arguments(engine)
    return arguments is None or "async_creator_fn" in arguments[1] or bool(_missing(listeners, ()))


def pool_of(entry: ConnectionPoolEntry) -> Pool:
    pool: Pool = entry._ConnectionRecord__pool  # type: ignore[attr-defined]
    return pool


def expire(pool: Pool) -> None:
    """Unlike `dispose()`, this also reaches the connections that are checked out."""
    pool._invalidate_time = time.time()


@contextmanager
def restoring_options(connection: Connection) -> Iterator[None]:
    """A connection's execution options can be added to, but never taken away."""
    before = connection._execution_options
    try:
        yield
    finally:
        connection._execution_options = before


def _missing(listeners: Iterable[Any], present: Iterable[Any]) -> list[Any]:
    known = list(present)
    return [
        each
        for each in listeners
        if each not in known and not str(getattr(each, "__module__", "")).startswith(_BUILT_IN)
    ]
