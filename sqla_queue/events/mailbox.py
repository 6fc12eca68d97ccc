"""The bounded hand-over of notifications from the listening thread to one consumer."""

import threading
from collections.abc import Callable, Sequence

from sqla_queue.connections.notifications import Notification

Wake = Callable[[], object]

_OVERHEAD = 200
"""Roughly the bytes that Python needs for a notification, besides its text."""


class Mailbox:
    """Never makes the listening thread wait: when it is full, it forgets and says so."""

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
        """All that it holds, and whether anything may have been missed since the last take."""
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
