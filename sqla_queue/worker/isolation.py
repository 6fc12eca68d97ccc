"""Telling a job that kills its process from the jobs that merely ran beside it.

When a process dies, all its jobs lose their leases, and any of them may be the cause. So when such
a job reaches its last attempt, it is marked as isolated, and runs beside no other job that has lost
a lease. Only if it loses its lease again after that mark does it become dead.
"""

import time
from collections import deque
from collections.abc import Callable

from sqla_queue.handling.job import ClaimedJob
from sqla_queue.worker.executors import Run

_LONGEST_WAIT = 2.0


class Isolation:
    """Holds back the runs whose jobs have lost a lease, until each may start."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Run, float]] = deque()
        self._running: set[Run] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, run: Run) -> None:
        self._waiting.append((run, time.monotonic() + _LONGEST_WAIT))

    def ended(self, runs: list[Run]) -> None:
        self._running.difference_update(runs)

    def start_what_can(self, start: Callable[[list[Run]], None]) -> list[Run]:
        """Return the runs that have ended instead, as the database refused their mark."""
        refused = []
        while self._waiting and not any(map(_must_run_alone, self._running)):
            run = self._waiting[0][0]
            if _must_run_alone(run):
                if self._running:
                    break
                if not run.consumer.isolate(run.jobs[0]):
                    refused.append(self._waiting.popleft()[0])
                    continue
            self._waiting.popleft()
            self._running.add(run)
            start([run])
        return refused

    def give_up(self, *, on_all: bool) -> list[Run]:
        """Requeue the jobs of runs that have waited too long to start, and return those runs."""
        given_up = []
        while self._waiting and (on_all or self._waiting[0][1] < time.monotonic()):
            given_up.append(run := self._waiting.popleft()[0])
            for job in run.jobs:
                if on_all:
                    job.hand_back()
                else:
                    job.postpone(_LONGEST_WAIT)
        return given_up


def must_run_alone(job: ClaimedJob) -> bool:
    return bool(job.has_lapsed) and job.attempt >= job.max_attempts


def _must_run_alone(run: Run) -> bool:
    return must_run_alone(run.jobs[0])
