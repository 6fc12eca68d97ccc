"""Waiting for another thread, in code that runs for `def` and `async def` handlers alike."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from typing import Any

from sqlalchemy.util import await_only

_TIME_TO_END = 5.0


class Waiter:
    """Blocks a handler's thread, or suspends its task from inside SQLAlchemy's greenlet."""

    __slots__ = ("_future", "_lock")

    def __init__(self, *, is_async: bool) -> None:
        self._future: asyncio.Future[None] | None = None
        if is_async:
            self._future = asyncio.get_running_loop().create_future()
        else:
            self._lock = threading.Lock()
            self._lock.acquire()

    def wait(self) -> None:
        if self._future is None:
            self._lock.acquire()
        else:
            await_only(self._future)


def wait_for(future: Future[None], *, is_async: bool) -> None:
    if not future.done():
        waiter = Waiter(is_async=is_async)
        future.add_done_callback(lambda _: wake([waiter]))
        waiter.wait()


def wake(waiters: Iterable[Waiter]) -> None:
    """From any thread. Each event loop is woken once, however many of its tasks wait."""
    futures_of = defaultdict(list)
    for waiter in waiters:
        if waiter._future is None:
            waiter._lock.release()
        else:
            futures_of[waiter._future.get_loop()].append(waiter._future)
    for loop, futures in futures_of.items():
        if not loop.is_closed():
            loop.call_soon_threadsafe(_resolve, futures)


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]]) -> None:
    """A task may ignore its cancellation, so the wait has a limit."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_TIME_TO_END)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
