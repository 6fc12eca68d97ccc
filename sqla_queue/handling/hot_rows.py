"""Rows that jobs have met on, and that they therefore lock and take turns on."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable

from sqla_queue.handling.waiting import Waiter, wake

RowName = tuple[str, str]
"""A row's table and key, as text. Locks are taken in this order, so that they cannot deadlock."""

_REMEMBERED = 10_000
_FORGOTTEN_AFTER = 60.0


class HotRows:
    """Each task has its own, so that a task that only reads a hot row doesn't wait for it."""

    def __init__(self) -> None:
        self._used_at: OrderedDict[RowName, float] = OrderedDict()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._used_at)

    def add(self, names: Iterable[RowName]) -> None:
        now = time.monotonic()
        with self._lock:
            for name in names:
                self._used_at[name] = now
                self._used_at.move_to_end(name)
            while len(self._used_at) > _REMEMBERED:
                self._used_at.popitem(last=False)

    def forget(self, names: Iterable[RowName]) -> None:
        with self._lock:
            for name in names:
                self._used_at.pop(name, None)

    def __contains__(self, name: RowName) -> bool:
        used_at = self._used_at.get(name)
        return used_at is not None and time.monotonic() - used_at < _FORGOTTEN_AFTER


class RowTurns:
    """Lets one job of a process at a time ask the database for a row's lock.

    If they all waited in the database, the jobs of one row would hold every connection.
    """

    def __init__(self) -> None:
        self._lines: dict[RowName, deque[Waiter]] = {}
        self._lock = threading.Lock()

    def take(self, name: RowName, *, is_async: bool) -> None:
        waiter = Waiter(is_async=is_async)
        with self._lock:
            line = self._lines.setdefault(name, deque())
            line.append(waiter)
            if len(line) == 1:
                return
        try:
            waiter.wait()
        except BaseException:  # its task was cancelled
            with self._lock:
                if line[0] is not waiter:
                    line.remove(waiter)
                    raise
            self.pass_on(name)
            raise

    def pass_on(self, name: RowName) -> None:
        with self._lock:
            line = self._lines[name]
            line.popleft()
            if line:
                wake([line[0]])
            else:
                del self._lines[name]
