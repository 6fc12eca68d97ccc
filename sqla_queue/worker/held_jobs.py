"""The jobs that a worker holds, from their claim until their outcome is in the database.

Outcomes are written in batches, to save commits:

- Completions go in the same statement as the next claim. They are written alone if no claim is
  coming, and by the completer if they are many.
- Requeues are written in a transaction of their own, before the next claim.

One locked row or one violated constraint fails a whole batch. Such a batch is set aside, and its
rows are then written as they come free, so that one bad row holds up no other. After any other
error the batch is kept and written again, which is harmless because every write is fenced.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sqla_queue.codec.failures import Failure
from sqla_queue.connections.retrying import brief
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.sqlstate import is_about_locks, is_refusal
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.jobs import fencing, outcomes
from sqla_queue.jobs.backoff import DEFAULT_BACKOFF, delay_after
from sqla_queue.jobs.failure_log import log_failure
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.completer import Write
from sqla_queue.worker.service import logger

T = TypeVar("T")

RETRY_LOCKED_AFTER = 0.1
_WORTH_A_COMMIT = 50
"""Fewer completions than this cost less as part of a claim than in a commit of their own."""


class HeldJobs:
    """The held jobs of one queue.

    It belongs to the claimer's thread, but any thread may count the jobs or take a `snapshot()`.
    """

    def __init__(
        self,
        c: QueueColumns,
        database: ServiceConnection,
        offer_to_completer: Callable[[Write], bool],
    ) -> None:
        self._columns = c
        self._database = database
        self._offer_to_completer = offer_to_completer
        self._jobs: set[ClaimedJob] = set()
        self._done: list[ClaimedJob] = []
        self._to_requeue: list[ClaimedJob] = []
        self._set_aside: deque[ClaimedJob] = deque()  # the completer's thread appends too
        self._retry_at = 0.0

    def __len__(self) -> int:
        return len(self._jobs)

    def snapshot(self) -> list[ClaimedJob]:
        return list(self._jobs)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._done or self._to_requeue or self._set_aside)

    def claimed(self, jobs: list[ClaimedJob]) -> None:
        self._jobs.update(jobs)

    def ended(self, jobs: list[ClaimedJob]) -> None:
        """Take the outcomes of jobs whose handlers have ended, to be written by a later call."""
        stored = []
        for job in jobs:
            if job.is_stored:
                stored.append(job)
            elif job.requeue is None:
                self._done.append(job)
            else:
                self._to_requeue.append(job)
        self._jobs.difference_update(stored)

    def hand_back_running(self, jobs: Sequence[ClaimedJob]) -> None:
        """Give jobs back to the queue although their handlers have not returned."""
        copies = [job.handed_back_copy() for job in jobs]
        self._jobs.difference_update(jobs)
        self._jobs.update(copies)
        self._to_requeue += copies

    def write_requeues(self) -> None:
        """Write the requeues, and try the outcomes that were set aside if they are due."""
        if self._to_requeue:
            self._write(self._to_requeue, self._database.transaction(), self._record)
        if self._set_aside and time.monotonic() >= self._retry_at:
            self._retry_set_aside()

    def write_done(self) -> None:
        """Write the completions now, without a claim."""
        if self._done:
            self._write(self._done, self._database.statement(), self._record)

    def write_done_with(self, claim: Callable[[Connection, list[ClaimedJob]], T]) -> T | None:
        """Run a claim that also completes the jobs it is given, which may be none.

        Return what `claim` returns, or `None` if the completions made the statement fail.
        """
        if len(self._done) >= _WORTH_A_COMMIT and self._offer_to_completer(
            partial(self._write_on_completer, self._done)
        ):
            self._done = []
        return self._write(self._done, self._database.statement(), claim)

    def report_lost(self, lost: int) -> None:
        if not lost:
            return
        logger.warning(
            "%d outcomes in %s were not accepted: the lease was lost, or they were written already",
            *(lost, self._columns.table.name),
        )

    def _write(
        self,
        batch: list[ClaimedJob],
        block: AbstractContextManager[Connection],
        write: Callable[[Connection, list[ClaimedJob]], T],
    ) -> T | None:
        """Write a batch or set it aside, and empty the list. If this raises, the list is kept."""
        try:
            with block as connection:
                result = write(connection, batch)
        except DBAPIError as error:
            if not (batch and (is_about_locks(error) or is_refusal(error))):
                raise
            self._set_aside.extend(batch)
            batch.clear()
            return None
        # Behind a pooler the block commits as it ends, so the jobs are held until then.
        self._jobs.difference_update(batch)
        batch.clear()
        return result

    def _write_on_completer(self, batch: list[ClaimedJob], database: ServiceConnection) -> None:
        """This runs in the completer's thread, which leaves every retry to the claimer's."""
        try:
            self._write(batch, database.statement(), self._record)
        except Exception:
            self._set_aside.extend(batch)

    def _record(self, connection: Connection, jobs: list[ClaimedJob]) -> None:
        self.report_lost(outcomes.record(connection, self._columns, jobs))

    def _retry_set_aside(self) -> None:
        jobs = list(self._set_aside)
        for job, error in narrow(jobs, self._write_unlocked, is_refusal):
            self._refused(job, error)
        self._set_aside.extend(job for job in jobs if job in self._jobs)
        for _ in jobs:
            self._set_aside.popleft()
        self._retry_at = time.monotonic() + RETRY_LOCKED_AFTER

    def _write_unlocked(self, jobs: list[ClaimedJob]) -> None:
        """Write the jobs whose rows nobody has locked. The others are still held afterwards."""
        c = self._columns
        try:
            with self._database.transaction() as connection:
                parameters = fencing.claim_parameters(c, jobs)
                ours = set(connection.scalars(fencing.lock(c, skip_locked=True), parameters))
                holding = set(connection.scalars(fencing.holding(c), parameters))
                self._record(connection, [jobs[position - 1] for position in ours])
        except DBAPIError as error:
            if is_about_locks(error) and not is_refusal(error):
                return
            raise
        waiting = [jobs[position - 1] for position in holding - ours]
        self._jobs.difference_update(set(jobs).difference(waiting))

    def _refused(self, job: ClaimedJob, error: Exception) -> None:
        """Deal with an outcome that a constraint or trigger of the application rejects.

        A rejected completion becomes a failure, which is written later.
        """
        logger.error("The outcome of job %s (%s) was refused: %s", job.id, job.task, brief(error))
        # Not even a failure can be written, so the job is left until its lease runs out.
        if job.requeue:
            self._jobs.discard(job)
            return
        job.fail(Failure.of(error), delay_after(DEFAULT_BACKOFF, job.attempt, error))
        log_failure(job, error)
