"""A worker's part in releasing the jobs that wait for a serial key or for their parents."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.sqlstate import is_about_locks
from sqla_queue.jobs.refusals import RefusedRows
from sqla_queue.jobs.release import Batch, Memory, release_batch
from sqla_queue.jobs.signal_reader import BATCH, Position
from sqla_queue.schema.columns import JobColumns, QueueColumns
from sqla_queue.worker.background import Work
from sqla_queue.worker.service import logger

_SHORTEST_PAUSE = 0.01
_LONGEST_WHILE_LOCKED = 0.25
_LONGEST_WHILE_REFUSED = 4.0
_RETRY_SPACING = 10
"""Trying left signals again takes no more than one part in this many of the time."""
_BRIEF_LOCK = 1.0
"""A burst worker waits this long for a lock, which may be no more than another worker's."""
_BLOCKED_PAUSE = 1.0
_MOVE_ON_EVERY = 1.0
_BUSY_FOR = 0.1


class _Left(NamedTuple):
    since: float
    due_at: float


class Releaser:
    """Each survey asks `signals.has_signals()`, and calls `release()` if there are any.

    Every worker reads each signal once. It remembers those that had to be left, and tries them
    again with growing pauses.

    While there is much to release and other jobs to claim, the completer takes the batches, so that
    claims need not wait. Only one thread at a time works on a batch.
    """

    def __init__(
        self,
        c: QueueColumns,
        database: ServiceConnection,
        refused: RefusedRows,
        offer_to_completer: Callable[[Work], bool],
    ) -> None:
        self._columns = c.as_jobs
        self._database = database
        self._offer_to_completer = offer_to_completer
        self._busy_until = -math.inf
        self._is_with_completer = False
        self._refusals = refused.release
        self._position = Position()
        self._memory = Memory()
        self._left: dict[int, _Left] = {}
        self._last_left_at = -math.inf
        self._release_at = 0.0
        self._move_on_at = math.inf
        """When to read although no signal waits, to get past those that other workers deleted."""
        self.retry_at = math.inf
        """When signals that were left are due for another try."""

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters of `signals.has_signals()`."""
        now = time.monotonic()
        is_due = now >= min(self.retry_at, self._move_on_at)
        may_be_brief = bool(self._left) and now < self._last_left_at + _BRIEF_LOCK
        return self._position.parameters | {"look_anyway": is_due or may_be_brief}

    def release(self) -> bool:
        """Act on one batch of signals, and return whether that made progress."""
        return not self._is_with_completer and self._release(self._database)

    def keep_up(self) -> bool:
        """If a batch was large lately, offer the completer the next. Return whether it has one."""
        if not self._is_with_completer and time.monotonic() < self._busy_until:
            self._is_with_completer = True
            if not self._offer_to_completer(self._release_on_completer):
                self._is_with_completer = False
        return self._is_with_completer

    def _release_on_completer(self, database: ServiceConnection) -> None:
        try:
            self._release(database)
        except Exception as error:
            # The next survey makes the same try, and raises if it fails too.
            logger.debug("The completer could not release waiting jobs", exc_info=error)
        finally:
            self._is_with_completer = False

    def _release(self, database: ServiceConnection) -> bool:
        c, now = self._columns, time.monotonic()
        if c is None or now < self._release_at:
            return False
        self._move_on_at = now + _MOVE_ON_EVERY
        try:
            has_retried = now >= self.retry_at and self._retry(c, database)
            batch = self._run(c, database)
        except DBAPIError as error:
            if not is_about_locks(error):
                raise
            # A table is locked, or a trigger waits. That is no reason to stop claiming other jobs.
            self._release_at = time.monotonic() + _BLOCKED_PAUSE
            self.retry_at = max(self.retry_at, self._release_at)
            return False
        self._position = batch.position
        self._remember(batch)
        if batch.is_large:
            self._busy_until = time.monotonic() + _BUSY_FOR
        return has_retried or batch.has_progressed

    def next_try(self, *, has_released: bool) -> float:
        """When to go on with signals that remain: more than a batch, or another worker's."""
        return max(self._release_at, time.monotonic() + (0 if has_released else _SHORTEST_PAUSE))

    def _run(
        self, c: JobColumns, database: ServiceConnection, again: list[int] | None = None
    ) -> Batch:
        transaction = database.transaction
        return release_batch(transaction, c, self._position, self._refusals, self._memory, again)

    def _retry(self, c: JobColumns, database: ServiceConnection) -> bool:
        began = time.monotonic()
        due = sorted(
            (left.due_at, each) for each, left in self._left.items() if left.due_at <= began
        )
        ids = [each for _, each in due[:BATCH]]
        batch = self._run(c, database, ids)
        if batch.had_turn:
            self._position = batch.position
            for each in set(ids) - batch.left.keys():
                del self._left[each]
            self._remember(batch)
        if not self._left:
            self._refusals.keep_only(())
        now = time.monotonic()
        soonest = now if batch.has_progressed else now + _RETRY_SPACING * (now - began)
        first_due = min((left.due_at for left in self._left.values()), default=math.inf)
        self.retry_at = max(soonest, first_due)
        return batch.has_progressed

    def _remember(self, batch: Batch) -> None:
        now = time.monotonic()
        for each, is_refused in batch.left.items():
            if each not in self._left:
                self._last_left_at = now
            since = self._left[each].since if each in self._left else now
            longest = _LONGEST_WHILE_REFUSED if is_refused else _LONGEST_WHILE_LOCKED
            pause = min(max(now - since, longest / 16), longest)
            # Rounding makes those that have waited long come due together.
            due_at = (now // pause + 1) * pause
            self._left[each] = _Left(since, due_at)
            self.retry_at = min(self.retry_at, due_at)
