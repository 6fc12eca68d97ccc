"""`listen()`: the events of some channels, as they are committed."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

import msgspec
from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from sqla_queue import options as check
from sqla_queue.connections import engines, event_loops
from sqla_queue.connections.notifications import Notification
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError, QueueError
from sqla_queue.events.hub import Hub, Mailbox
from sqla_queue.publish import channel_name

DEFAULT_BUFFER_SIZE = 32 * 1024 * 1024

_decode = msgspec.json.Decoder().decode


class Event(msgspec.Struct, frozen=True):
    """A notification, or a warning that some may have been lost."""

    channel: str
    payload: Any
    """Decoded JSON. Text that is not JSON arrives as it is."""
    missed: bool = False
    """Events of this channel may have been lost, so reload what they would have told you.

    Such an event has no payload. It follows a lost connection or an overflowing buffer.
    """


class _Events:
    def __init__(self, engine: Engine, channels: Sequence[str], buffer_size: int) -> None:
        self._mailbox = Mailbox(channels, buffer_size)
        self._taken: deque[Notification | Event] = deque()
        self._hub, self._listening = Hub.join(engine, self._mailbox)

    def close(self) -> None:
        """End the iteration. Safe in any thread."""
        self._mailbox.close()

    def _leave(self) -> Future[None] | None:
        """Stop listening. If that closes the connection, return a future of its end."""
        self.close()
        return self._hub.ended if self._hub.leave(self._mailbox) else None

    def _poll(self) -> Event | None:
        """The next event if one has arrived, without waiting."""
        if self._mailbox.is_closed:
            if self._hub.ended.done():
                self._hub.ended.result()
            raise _Closed("These events are closed: call get() inside the block of listen()")
        if not self._taken:
            notifications, has_missed = self._mailbox.take()
            self._taken.extend(notifications)
            if has_missed:
                self._taken.extend(Event(name, None, True) for name in self._mailbox.channels)
        try:
            taken = self._taken.popleft()
        except IndexError:
            return None
        if isinstance(taken, Event):
            return taken
        try:
            return Event(taken.channel, _decode(taken.payload))
        except (msgspec.DecodeError, RecursionError):
            return Event(taken.channel, taken.payload)


class Events(_Events):
    """What `with listen(...)` gives: iterate over it, or call `get()`."""

    def get(self, timeout: Duration | None = None) -> Event | None:
        """The next event, or `None` if none comes within `timeout`."""
        seconds = _seconds(timeout)
        while (event := self._poll()) is None:
            if not self._wait(seconds):
                break
        return event

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            while (event := self._poll()) is None:
                self._wait(None)
        except _Closed:
            raise StopIteration from None
        return event

    def _wait(self, timeout: float | None) -> bool:
        # A bare lock is several times cheaper to wait on than a threading.Event.
        ready = threading.Lock()
        ready.acquire()
        self._mailbox.wake_when_ready(ready.release)
        try:
            return ready.acquire(timeout=-1 if timeout is None else timeout)
        finally:
            self._mailbox.stop_waking(ready.release)


class AsyncEvents(_Events):
    """What `async with listen(...)` gives: use `async for`, or await `get()`."""

    async def get(self, timeout: Duration | None = None) -> Event | None:
        """The next event, or `None` if none comes within `timeout`."""
        seconds = _seconds(timeout)
        while (event := self._poll()) is None:
            if not await self._wait(seconds):
                break
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            while (event := self._poll()) is None:
                await self._wait(None)
        except _Closed:
            raise StopAsyncIteration from None
        return event

    async def _wait(self, timeout: float | None) -> bool:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # a closed loop must not disturb other subscribers
                loop.call_soon_threadsafe(ready.set)

        self._mailbox.wake_when_ready(wake)
        try:
            async with asyncio.timeout(timeout):
                return await ready.wait()
        except TimeoutError:
            return False
        finally:
            self._mailbox.stop_waking(wake)


class Subscription:
    """What `listen()` returns. It listens from the start of its block to the end."""

    def __init__(self, engine: Engine, channels: Sequence[str], buffer_size: int) -> None:
        self._arguments = (engine, channels, buffer_size)
        self._events: _Events | None = None

    def __enter__(self) -> Events:
        self._check_idle()
        events = self._events = Events(*self._arguments)
        try:
            events._listening.result()
        except BaseException:
            self._leave()
            raise
        return events

    def __exit__(self, *_: object) -> None:
        if ended := self._leave():
            ended.exception()

    async def __aenter__(self) -> AsyncEvents:
        self._check_idle()
        event_loops.offer_home(self._arguments[0].dialect, asyncio.get_running_loop())
        events = self._events = AsyncEvents(*self._arguments)
        try:
            await asyncio.wrap_future(events._listening)
        except BaseException:
            self._leave()
            raise
        return events

    async def __aexit__(self, *_: object) -> None:
        if ended := self._leave():
            with suppress(Exception):
                await asyncio.shield(asyncio.wrap_future(ended))

    def _check_idle(self) -> None:
        if self._events is not None:
            raise RuntimeError("This subscription is in use: call listen() for each consumer")

    def _leave(self) -> Future[None] | None:
        events, self._events = self._events, None
        return None if events is None else events._leave()


def listen(
    engine: Engine | AsyncEngine, /, *channels: str, buffer_size: int = DEFAULT_BUFFER_SIZE
) -> Subscription:
    """Listen on channels in a `with` or `async with` block, with either kind of engine.

    All blocks on one engine share a connection, which is not taken from its pool. A consumer that
    falls more than `buffer_size` bytes behind loses those events, and is told so.
    """
    sync_engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
    if not isinstance(sync_engine, Engine):
        raise ArgumentError(
            f"listen() needs an Engine or an AsyncEngine, not {type(engine).__name__}. "
            "For a URL, call create_engine() first"
        )
    engines.adopt(sync_engine)
    if not channels:
        raise ArgumentError('Name a channel to listen on, as in listen(engine, "orders")')
    names = list(dict.fromkeys(map(channel_name, channels)))
    return Subscription(sync_engine, names, check.count(buffer_size, "buffer_size"))


class _Closed(QueueError):
    pass


def _seconds(timeout: Duration | None) -> float | None:
    return None if timeout is None else check.seconds(timeout, "timeout")
