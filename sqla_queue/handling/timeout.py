"""A handler's timeout, which stands still while the job waits for a connection or for its rows."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

Watcher = Callable[[float | None], None]
"""Told the seconds that are left when the clock starts, and `None` when it stops."""


class Timeout:
    def __init__(self, seconds: float | None) -> None:
        self._deadline = time.monotonic() + seconds if seconds else math.inf
        self._watchers: list[Watcher] = []

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._deadline

    @contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        """For whatever enforces the timeout, such as an event loop or a supervisor."""
        self._watchers.append(watcher)
        watcher(self._deadline - time.monotonic())
        try:
            yield
        finally:
            self._watchers.remove(watcher)
            watcher(None)

    def stop(self) -> None:
        self._deadline = math.inf

    async def bound(self, call: Awaitable[object]) -> object:
        """Await `call`, and cancel it when the time is up."""

        def reschedule(left: float | None) -> None:
            if not limit.expired():
                limit.reschedule(None if left is None else loop.time() + left)

        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as limit:
                with self.watched_by(reschedule):
                    return await call
        finally:
            if limit.expired():  # the loop's clock may be a little ahead of ours
                self._deadline = -math.inf

    @contextmanager
    def paused(self) -> Iterator[None]:
        left = self._deadline - time.monotonic()
        if not 0 < left < math.inf:
            yield
            return
        self._set(None)
        try:
            yield
        finally:
            self._set(left)

    def _set(self, left: float | None) -> None:
        self._deadline = math.inf if left is None else time.monotonic() + left
        for watcher in self._watchers:
            watcher(left)
