"""The service that keeps a worker's claims alive, from a thread that no handler can block."""

import time

from sqla_queue.operations import outcomes
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.feed import Feed
from sqla_queue.worker.service import Service

_PROGRESS_EVERY = 0.25


class Leases(Service):
    name = "leases"

    def __init__(self, claimer: Claimer, lease: float) -> None:
        super().__init__(claimer.links)
        self._claimer = claimer
        self._lease = lease
        self._renew_at = 0.0

    def renew_now(self) -> None:
        """A renewal also finds out which jobs were asked to cancel."""
        self._renew_at = 0.0
        self.wake()

    def step(self) -> float:
        now = time.monotonic()
        if is_due := now >= self._renew_at:
            self._renew_at = now + self._lease / 3
        try:
            for feed in self._claimer.feeds:
                self._renew(feed, everything=is_due)
        except BaseException:
            self._renew_at = 0.0
            raise
        return min(_PROGRESS_EVERY, self._lease / 12, self._renew_at - time.monotonic())

    def _renew(self, feed: Feed, *, everything: bool) -> None:
        jobs = [job for job in list(feed.held) if everything or job.progress]
        if not jobs:
            return
        progress = [job.progress for job in jobs]
        with self.links[feed.definition.binds.engine].statement() as connection:
            holding = outcomes.renew(connection, feed.columns, jobs, self._lease, progress)
        for job, stored in zip(jobs, progress, strict=True):
            if job.progress is stored:
                job.progress = None
        told_to_stop = (job for index, job in enumerate(jobs) if holding.get(index, True))
        self._claimer.cancel([job for job in told_to_stop if not job.is_ending])
