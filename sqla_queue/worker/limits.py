"""Keeping claims within their tasks' limits, which hold across all workers."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from itertools import chain

from sqlalchemy import Connection

from sqla_queue.db.precompiled import fetch
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.jobs import rate_windows
from sqla_queue.jobs.limits import per_seconds, take_turn
from sqla_queue.jobs.rate_windows import RateWindow
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.fairness import Lane
from sqla_queue.worker.lookback import Lookback
from sqla_queue.worker.statements import WorkStatements

_REST_WHEN_FULL = 0.1
_REST_WHEN_LOCKED = 0.005

_Bucket = tuple[str, str | None]
"""A task, and the value that its limit is counted by."""


class Limits:
    """Counts and claims under one lock, so that two workers never both see the same room."""

    def __init__(self, c: QueueColumns, statements: WorkStatements) -> None:
        self._columns = c
        self._statements = statements
        self._resting: dict[_Bucket, float] = {}
        self._full: set[_Bucket] = set()
        self._tight: set[_Bucket] = set()
        self._windows: dict[_Bucket, RateWindow] = {}
        self._read_at = 0.0
        self._lookback = Lookback()
        self._running: list[int] = []
        self._counted_at = -math.inf
        """The database's time at the last count, which found `_running`."""

    def rests_until(self, lane: Lane) -> float:
        """The monotonic time before which a claim from this lane would be in vain."""
        return self._resting.get(_bucket(lane), -math.inf)

    def is_tight(self, lanes: list[Lane]) -> bool:
        """Whether jobs that have ended should leave the table before these lanes are counted.

        They count as running until then. While at most half of a limit is in use, there is room to
        replace them all even so.
        """
        return not self._tight.isdisjoint(map(_bucket, lanes))

    def make_room(self, ended: list[ClaimedJob]) -> bool:
        """Let the full limits of these jobs' tasks be tried again, and say if there were any."""
        if not self._full:
            return False
        tasks = {job.task for job in ended}
        reopened = {bucket for bucket in self._full if bucket[0] in tasks}
        for bucket in reopened:
            self._resting.pop(bucket, None)
        self._full -= reopened
        return bool(reopened)

    def restrict(self, connection: Connection, lanes: list[Lane]) -> None:
        """Cap each lane to its limit's room. The claim must follow in the same transaction."""
        now = time.monotonic()
        self._resting = {bucket: until for bucket, until in self._resting.items() if until > now}
        self._full.intersection_update(self._resting)
        self._windows = {}
        limited = [lane for lane in lanes if lane.handler.limit]
        if not take_turn(connection, self._columns):
            for lane in limited:
                lane.cap(0)
                self._resting[_bucket(lane)] = now + _REST_WHEN_LOCKED
            return
        running = self._count_running(connection, limited)
        self._read_windows(connection, limited)
        granted: Counter[_Bucket] = Counter()
        self._tight.difference_update(map(_bucket, limited))
        for lane in limited:
            bucket, limit = _bucket(lane), lane.handler.limit
            assert limit
            window = self._windows.get(bucket)
            if limit.running is not None:
                renamed = sum(running[alias, lane.limit_key] for alias in lane.handler.aliases)
                in_use = running[bucket] + renamed + granted[bucket]
                lane.cap(limit.running - in_use)
                if 2 * (in_use + lane.take) > limit.running:
                    self._tight.add(bucket)
            if window is not None:
                lane.cap(window.room - granted[bucket])
            if window is not None and not window.room:
                self._resting[bucket] = now + window.reopens_in
            elif not lane.take:
                self._resting[bucket] = now + _REST_WHEN_FULL
                self._full.add(bucket)
            granted[bucket] += lane.take

    def record(self, connection: Connection, taken: Mapping[Lane, int]) -> None:
        """Count the jobs just claimed against their rate limits."""
        used = {}
        for lane, jobs in taken.items():
            if window := self._windows.get(_bucket(lane)):
                window.record(jobs, window.now + time.monotonic() - self._read_at)
                used[window.name] = window
        if used:
            rate_windows.write(connection, self._columns, list(used.values()))

    def _count_running(self, connection: Connection, lanes: list[Lane]) -> Counter[_Bucket]:
        if not any(lane.handler.limit and lane.handler.limit.running for lane in lanes):
            return Counter()
        # Claims take turns under the lock, so whatever runs now either ran at the last count or has
        # started since. That spares the count the index entries of all jobs that ended earlier.
        with self._lookback.scan() as depth:
            earlier = [] if depth is self._lookback.whole else self._running
            parameters = {"running_id": earlier, "started_since": depth.before(self._counted_at)}
            rows = fetch(connection, self._statements.running, parameters)
        running = {(task, limit_key): ids for _, task, limit_key, ids in rows if ids}
        self._counted_at, self._running = rows[0][0], list(chain(*running.values()))
        self._tight.intersection_update(running)
        return Counter({bucket: len(ids) for bucket, ids in running.items()})

    def _read_windows(self, connection: Connection, lanes: list[Lane]) -> None:
        rates = {
            _bucket(lane): (limit.rate, per_seconds(limit))
            for lane in lanes
            if (limit := lane.handler.limit) and limit.rate
        }
        if rates:
            self._read_at = time.monotonic()
            named = {_name(bucket): rate for bucket, rate in rates.items()}
            windows = rate_windows.read(connection, self._columns, named)
            self._windows = {bucket: windows[_name(bucket)] for bucket in rates}


def _bucket(lane: Lane) -> _Bucket:
    return (lane.handler.name, lane.limit_key)


def _name(bucket: _Bucket) -> str:
    task, limit_key = bucket
    return task if limit_key is None else f"{task}\x1f{limit_key[:500]}"
