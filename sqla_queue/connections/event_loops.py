"""Connecting from the library's own event loops, when the application's way is tied to one loop.

Each service runs a loop of its own, so that no handler can block it. But a connector such as Cloud
SQL's works only on the loop that made it, and so may an async password function. That loop is the
engine's *home*. Where connecting fails elsewhere, it is done at home and the result brought over.
"""

import asyncio
import os
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Dialect, Engine, Pool
from sqlalchemy.util import await_only, greenlet_spawn

from sqla_queue.connections.retrying import is_transient
from sqla_queue.db.sqlstate import sqlstate
from sqla_queue.internals import asyncpg, pools
from sqla_queue.internals import engines as internals

T = TypeVar("T")

_TIMEOUT = 10.0

# The loops on which engines have connected, and those to use for engines that have yet to.
_homes: WeakKeyDictionary[Dialect, AbstractEventLoop] = WeakKeyDictionary()
_offers: WeakKeyDictionary[Dialect, AbstractEventLoop] = WeakKeyDictionary()


def new_loop() -> AbstractEventLoop:
    """A loop that every driver can use. psycopg refuses the one that Windows makes by default."""
    return asyncio.SelectorEventLoop() if sys.platform == "win32" else asyncio.new_event_loop()


def suits_psycopg(loop: AbstractEventLoop) -> bool:
    return not (sys.platform == "win32" and isinstance(loop, asyncio.ProactorEventLoop))


def note_home(dialect: Dialect) -> None:
    """Make the running loop the home of an engine that has just connected, if it has none."""
    if dialect.is_async and not _open_loop(_homes, dialect):
        _homes[dialect] = asyncio.get_running_loop()


def offer_home(dialect: Dialect, loop: AbstractEventLoop) -> None:
    """Name the loop of the application's code, in case the engine has not connected yet."""
    _offers[dialect] = loop


def connect_from_any_loop(engine: Engine, pool: Pool) -> None:
    """Make `pool`, which is a copy of the engine's, usable on any loop."""
    if engine.dialect.is_async and _runs_applications_code(engine):
        pools.wrap_creator(pool, partial(_connect, engine.dialect))


def _runs_applications_code(engine: Engine) -> bool:
    if (arguments := internals.connect_arguments(engine)) is None:
        return True
    named, listeners = arguments[1], engine.dialect.dispatch.do_connect
    return any(callable(named.get(name)) for name in ("async_creator_fn", "password")) or any(
        not str(getattr(each, "__module__", "")).startswith("sqla_queue.") for each in listeners
    )


def _connect(dialect: Dialect, connect: Callable[[], Any]) -> Any:
    here, home = asyncio.get_running_loop(), _open_loop(_homes, dialect)
    if home is None:
        home = _open_loop(_offers, dialect) or _spare_loop()
        if home is not here:
            # A connector that is made on first use must not be tied to a service's loop.
            _run_on(home, lambda: connect().close())
        _homes[dialect] = home
    try:
        return connect()
    except Exception as error:
        if home is here or sqlstate(error) or is_transient(error):
            raise
    if dialect.driver != "asyncpg":
        return _run_on(home, connect)  # psycopg's connections belong to no loop
    adapter, reconnect = _run_on(home, partial(_learn_how_to_connect, connect))
    asyncpg.replace_driver(adapter, await_only(asyncio.wait_for(reconnect(), _TIMEOUT)))
    return adapter


def _learn_how_to_connect(connect: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
    """An asyncpg connection cannot leave its loop, but another can be made in the same way."""
    adapter = connect()
    try:
        return adapter, await_only(asyncpg.way_to_reconnect(adapter.driver_connection))
    finally:
        adapter.close()


def _run_on(loop: AbstractEventLoop, function: Callable[[], T]) -> T:
    running = asyncio.run_coroutine_threadsafe(greenlet_spawn(function), loop)
    return await_only(asyncio.wait_for(asyncio.wrap_future(running), _TIMEOUT))


def _open_loop(
    loops: WeakKeyDictionary[Dialect, AbstractEventLoop], dialect: Dialect
) -> AbstractEventLoop | None:
    loop = loops.get(dialect)
    return loop if loop and not loop.is_closed() else None


@cache
def _spare_loop() -> AbstractEventLoop:
    """The home of engines in a process that runs no async code of the application's."""
    loop = new_loop()
    threading.Thread(target=loop.run_forever, name="sqla_queue connector", daemon=True).start()
    return loop


def _after_fork() -> None:
    _homes.clear()
    _offers.clear()
    _spare_loop.cache_clear()


if hasattr(os, "register_at_fork"):  # a child has none of the threads that ran these loops
    os.register_at_fork(after_in_child=_after_fork)
