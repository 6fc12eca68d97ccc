"""One listening connection per engine, shared by all the `listen()` blocks in a process.

The hub's thread reads every notification, and puts it in the mailbox of each block that wants it.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import ClassVar

from sqlalchemy import Engine

from sqla_queue.connections.notifications import (
    LISTENING_SETTINGS,
    ListeningConnection,
    Notification,
)
from sqla_queue.errors import DefinitionError
from sqla_queue.worker.service import Service

Wake = Callable[[], object]

_OVERHEAD = 200
"""Roughly the bytes that Python needs for a notification, besides its text."""

_LONGEST_WAIT = 0.02
"""Seconds of one wait for notifications. A new block's LISTEN is delayed by up to this much."""
_PING_EVERY = 2.0


class Mailbox:
    """Holds notifications for one consumer, up to `capacity` bytes.

    A slow consumer must not hold up the listening thread. So a full mailbox drops what it holds,
    and tells the consumer that it has missed events.
    """

    def __init__(self, channels: Sequence[str], capacity: int) -> None:
        self.channels = channels
        self.is_closed = False
        self._capacity = capacity
        self._lock = threading.Lock()
        self._held: list[Notification] = []
        self._size = 0
        self._has_missed = False
        self._waiting: set[Wake] = set()

    def put(self, notifications: list[Notification]) -> None:
        size = sum([len(each.payload) for each in notifications]) + _OVERHEAD * len(notifications)
        with self._lock:
            if self._held and self._size + size > self._capacity:
                self._forget()
            self._held += notifications
            self._size += size
            self._wake()

    def report_gap(self) -> None:
        with self._lock:
            self._has_missed = True
            self._wake()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._forget()
            self._wake()

    def take(self) -> tuple[list[Notification], bool]:
        """Take all notifications, and learn whether any may have been missed since last time."""
        with self._lock:
            taken = self._held, self._has_missed
            self._held, self._size, self._has_missed = [], 0, False
        return taken

    def wake_when_ready(self, wake: Wake) -> None:
        with self._lock:
            self._waiting.add(wake)
            if self._held or self._has_missed or self.is_closed:
                self._wake()

    def stop_waking(self, wake: Wake) -> None:
        with self._lock:
            self._waiting.discard(wake)

    def _forget(self) -> None:
        self._held, self._size, self._has_missed = [], 0, True

    def _wake(self) -> None:
        while self._waiting:
            self._waiting.pop()()


class Hub(Service):
    """The thread that listens on one engine.

    The server's notification queue fills up if a listener stops reading, so the hub keeps reading
    however slow its consumers are.
    """

    name = "events"
    connection_settings = LISTENING_SETTINGS

    _running: ClassVar[dict[Engine, "Hub"]] = {}
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, engine: Engine) -> None:
        super().__init__([engine])
        self._engine = engine
        self._connection = ListeningConnection(self.databases[engine], ping_every=_PING_EVERY)
        self._members: set[Mailbox] = set()
        self._changes: deque[tuple[Mailbox, Future[None] | None]] = deque()
        """Mailboxes to add, each with the future that its owner waits on, or to remove."""
        self._mailboxes: dict[str, set[Mailbox]] = {}

    @classmethod
    def join(cls, engine: Engine, mailbox: Mailbox) -> tuple["Hub", Future[None]]:
        """Add a mailbox to the engine's hub, starting one if need be. Follow with `leave()`.

        The future is done once the hub listens on the mailbox's channels.
        """
        listening: Future[None] = Future()
        listening.set_running_or_notify_cancel()
        with cls._lock:
            hub = cls._running.get(engine) or cls(engine)
            hub._changes.append((mailbox, listening))
            if not hub._members:
                cls._running[engine] = hub
                threading.Thread(target=hub._launch, name="sqla_queue events", daemon=True).start()
            hub._members.add(mailbox)
        return hub, listening

    def leave(self, mailbox: Mailbox) -> bool:
        """Remove a mailbox, and return whether it was the last.

        The hub then stops, and its connection is closed by the time that `ended` is done.
        """
        with self._lock:
            self._members.discard(mailbox)
            self._changes.append((mailbox, None))
            if self._members:
                return False
            self._retire()
        self.ask_to_stop()
        return True

    def prepare(self) -> None:
        self._connect()

    def step(self) -> float:
        with self._connection.closing_on_error():
            if not self._connection.is_open:
                self._reconnect()
            while self._changes:
                self._change(*self._changes[0])
                self._changes.popleft()  # only now, so that a change that failed is tried again
            if arrived := self._connection.wait(_LONGEST_WAIT):
                self._deliver(arrived)
        return 0.0

    def _launch(self) -> None:
        self.ended.add_done_callback(self._dismiss)
        # If starting fails, `_dismiss` passes the error to the blocks that wait.
        with suppress(Exception):
            self.start()

    def _connect(self) -> None:
        self._connection.open(self._mailboxes)
        if self._connection.is_deaf:
            raise DefinitionError(
                "This engine leads to a connection pooler, through which LISTEN hears nothing. "
                "Give listen() an engine that connects to PostgreSQL itself, "
                "or to a pooler in session mode"
            )
        # A consumer reloads its state when it hears of a gap. Reporting the gap only after LISTEN
        # means that no event can fall between that reload and the next notification.
        for mailbox in set().union(*self._mailboxes.values()):
            mailbox.report_gap()

    def _reconnect(self) -> None:
        try:
            self._connect()
        except Exception as error:
            self._turn_away(error)
            raise

    def _change(self, mailbox: Mailbox, listening: Future[None] | None) -> None:
        if listening is None:
            self._remove(mailbox)
        elif not listening.done():  # `_turn_away` may have failed it already
            self._add(mailbox)
            listening.set_result(None)

    def _add(self, mailbox: Mailbox) -> None:
        for channel in set(mailbox.channels).difference(self._mailboxes):
            self._connection.listen(channel)
        for channel in mailbox.channels:
            self._mailboxes.setdefault(channel, set()).add(mailbox)

    def _remove(self, mailbox: Mailbox) -> None:
        for channel in self._mailboxes.keys() & mailbox.channels:
            self._mailboxes[channel].discard(mailbox)
            if not self._mailboxes[channel]:
                del self._mailboxes[channel]
                self._connection.unlisten(channel)

    def _deliver(self, arrived: list[Notification]) -> None:
        shares: defaultdict[Mailbox, list[Notification]] = defaultdict(list)
        for notification in arrived:
            for mailbox in self._mailboxes.get(notification.channel, ()):
                shares[mailbox].append(notification)
        for mailbox, share in shares.items():
            mailbox.put(share)

    def _dismiss(self, ended: Future[None]) -> None:
        """When the hub's thread ends, wake every consumer, so that none waits for ever."""
        with self._lock:
            self._retire()
        self._turn_away(ended.exception() or ConnectionError("No longer listening"))
        for mailbox in list(self._members):
            mailbox.close()

    def _turn_away(self, error: BaseException) -> None:
        """Fail the `listen()` blocks that are being entered. Open ones wait for a connection."""
        for _, listening in list(self._changes):
            if listening is not None and not listening.done():
                listening.set_exception(error)

    def _retire(self) -> None:
        if self._running.get(self._engine) is self:
            del self._running[self._engine]

    @classmethod
    def _forget_all(cls) -> None:
        cls._running, cls._lock = {}, threading.Lock()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=Hub._forget_all)
