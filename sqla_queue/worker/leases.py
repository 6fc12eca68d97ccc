"""The service that keeps a worker's claims alive, from a thread that no handler can block."""

import time
from concurrent.futures import Future
from functools import partial

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.jobs import fencing, leases, progress
from sqla_queue.jobs.refusals import bury
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.service import Service, Siblings

_PROGRESS_EVERY = 0.25
_RETRY_AFTER = 1.0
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
        self._retry_at: dict[Consumer, float] = {}
        """The tenants whose last renewal failed."""

    def renew_now(self) -> None:
        """Renew every lease at once, which is also how the worker learns of cancelled jobs."""
        self._renew_at = 0.0
        self.wake()

    def step(self) -> float:
        now = time.monotonic()
        if is_due := now >= self._renew_at:
            self._renew_at = now + self._lease / 3
        try:
            active_consumers = self._claimer.active_consumers
            for consumer in active_consumers:
                self._renew_or_put_off(consumer, everything=is_due)
            for gone in (self._locked.keys() | self._retry_at.keys()).difference(active_consumers):
                self._locked.pop(gone, None)
                self._retry_at.pop(gone, None)
        except BaseException:
            self._renew_at = 0.0
            raise
        longest = LOCKED_ROWS_EVERY if self._locked else _PROGRESS_EVERY
        return min(longest, self._lease / 12, self._renew_at - time.monotonic())

    def _renew_or_put_off(self, consumer: Consumer, *, everything: bool) -> None:
        """A tenant whose table is locked must not keep the others' leases from being renewed."""
        if (retry_at := self._retry_at.get(consumer)) and time.monotonic() < retry_at:
            return
        self._retry_at.pop(consumer, None)
        with consumer.containing_errors():
            self._renew(consumer, everything=everything or retry_at is not None)
            return
        self._retry_at[consumer] = time.monotonic() + min(_RETRY_AFTER, self._lease / 6)

    def _renew(self, consumer: Consumer, *, everything: bool) -> None:
        locked = self._locked.pop(consumer, ())
        held = consumer.held.snapshot()
        for refusals in (consumer.held.refused.progress, consumer.held.refused.renewal):
            refusals.keep_only(held)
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
                self._renew_alike(consumer, alike, has_snapshot, everything=everything)
        finally:
            renewal.set_result(None)

    def _renew_alike(
        self, consumer: Consumer, jobs: list[ClaimedJob], has_snapshot: bool, *, everything: bool
    ) -> None:
        c, refused = consumer.columns, consumer.held.refused
        database = consumer.definition.reach(self.databases[consumer.definition.binds.engine])
        reported = {job: job.progress for job in jobs if job.progress}
        answers: dict[ClaimedJob, leases.Renewal | None] = {}

        def renew(part: list[ClaimedJob], *, with_progress: bool = False) -> int:
            encoded = [reported[job] for job in part] if with_progress else ()
            with database.statement() as connection:
                holding = leases.renew(
                    connection, c, part, self._lease, encoded, spares_snapshots=has_snapshot
                )
            answers.update((job, holding.get(index)) for index, job in enumerate(part))
            return sum(each.is_renewed for each in holding.values())

        # Progress that the database refuses goes to the registry, and costs no job its lease.
        refused.progress.attempt(
            [job for job in reported if job not in refused.progress],
            partial(renew, with_progress=True),
        )
        rest = [j for j in jobs if j not in answers and (everything or j not in refused.renewal)]
        # A job may well end before its lease does, so it dies only at a second routine renewal,
        # which is the last before the lease runs out.
        kill = partial(bury, database.transaction, c, "processing")
        if refused.renewal.attempt(rest, renew, kill, grace=self._lease / 4):
            answers |= _without_renewing(database, c, [job for job in rest if job not in answers])

        locked = {job for job, answer in answers.items() if answer and not answer.is_renewed}
        if aside := {
            job: encoded
            for job, encoded in reported.items()
            if job in locked or job.has_progress_aside or job in refused.progress
        }:
            with database.statement() as connection:
                progress.put(connection, c, aside.items())
        for job, stored in reported.items():
            job.has_progress_aside |= job in aside
            if job.progress is stored:
                job.progress = None
        if locked:
            self._locked.setdefault(consumer, set()).update(locked)
        told_to_stop = (job for job, each in answers.items() if not each or each.cancel_requested)
        self._claimer.cancel([job for job in told_to_stop if not job.is_ending])


def _without_renewing(
    database: ServiceConnection, c: QueueColumns, jobs: list[ClaimedJob]
) -> dict[ClaimedJob, leases.Renewal | None]:
    """What a renewal would have told of these jobs: whether they are lost or cancelled."""
    with database.statement() as connection:
        rows = connection.execute(fencing.holding(c), fencing.claim_parameters(c, jobs))
        holding = {at: leases.Renewal(is_cancelled, is_renewed=False) for at, is_cancelled in rows}
    return {job: holding.get(position) for position, job in enumerate(jobs, 1)}
