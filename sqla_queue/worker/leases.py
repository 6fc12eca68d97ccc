"""The service that keeps a worker's claims alive, from a thread that no handler can block."""

import time
from concurrent.futures import Future

from sqla_queue.handling.job import ClaimedJob
from sqla_queue.jobs import leases, progress
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.service import Service, Siblings

_PROGRESS_EVERY = 0.25
LOCKED_ROWS_EVERY = 0.1
"""Seconds between tries to renew a locked row, whose lease may run out under the lock."""


class Leases(Service):
    name = "leases"

    def __init__(self, claimer: Claimer, lease: float, siblings: Siblings) -> None:
        super().__init__(claimer.databases, siblings)
        self._claimer = claimer
        self._lease = lease
        self._renew_at = 0.0
        self._locked: dict[Consumer, set[ClaimedJob]] = {}

    def renew_now(self) -> None:
        """Renew every lease at once, which is also how the worker learns of cancelled jobs."""
        self._renew_at = 0.0
        self.wake()

    def step(self) -> float:
        now = time.monotonic()
        if is_due := now >= self._renew_at:
            self._renew_at = now + self._lease / 3
        try:
            for consumer in self._claimer.consumers:
                self._renew(consumer, everything=is_due)
        except BaseException:
            self._renew_at = 0.0
            raise
        longest = LOCKED_ROWS_EVERY if self._locked else _PROGRESS_EVERY
        return min(longest, self._lease / 12, self._renew_at - time.monotonic())

    def _renew(self, consumer: Consumer, *, everything: bool) -> None:
        locked = self._locked.pop(consumer, ())
        held = consumer.held.snapshot()
        jobs = [job for job in held if everything or job.progress or job in locked]
        if not jobs:
            return
        # Set before `has_snapshot` is read, so that a job which is taking one now waits for this.
        renewal: Future[None] = Future()
        by_snapshot: dict[bool, list[ClaimedJob]] = {}
        for job in jobs:
            job.renewal = renewal
            by_snapshot.setdefault(job.has_snapshot, []).append(job)
        try:
            for has_snapshot, alike in by_snapshot.items():
                self._renew_alike(consumer, alike, has_snapshot)
        finally:
            renewal.set_result(None)

    def _renew_alike(self, consumer: Consumer, jobs: list[ClaimedJob], has_snapshot: bool) -> None:
        c, reported = consumer.columns, [job.progress for job in jobs]
        with self.databases[consumer.definition.binds.engine].statement() as connection:
            holding = leases.renew(
                connection, c, jobs, self._lease, reported, spares_snapshots=has_snapshot
            )
            passed_over = {jobs[index] for index, each in holding.items() if not each.is_renewed}
            aside = {
                job: encoded
                for job, encoded in zip(jobs, reported, strict=True)
                if encoded and (job in passed_over or job.has_progress_aside)
            }
            if aside:
                progress.put(connection, c, aside.items())
        for job, stored in zip(jobs, reported, strict=True):
            job.has_progress_aside |= job in aside
            if job.progress is stored:
                job.progress = None
        if passed_over:
            self._locked.setdefault(consumer, set()).update(passed_over)
        told_to_stop = (
            job
            for index, job in enumerate(jobs)
            if index not in holding or holding[index].cancel_requested
        )
        self._claimer.cancel([job for job in told_to_stop if not job.is_ending])
