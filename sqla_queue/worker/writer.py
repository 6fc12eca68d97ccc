"""Writing the outcomes of jobs in batches, so that one bad row holds up no other."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sqla_queue.codec.failures import Failure
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.sqlstate import is_about_data, is_about_locks
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.jobs import fencing, outcomes
from sqla_queue.jobs.backoff import DEFAULT_BACKOFF, delay_after
from sqla_queue.jobs.retry import Requeue
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.completer import Errand

logger = logging.getLogger("sqla_queue.worker")

RETRY_LOCKED_AFTER = 0.1
_WORTH_A_COMMIT = 50


class OutcomeWriter:
    """Keeps each outcome until it is written. Writing one twice is harmless: it is fenced."""

    def __init__(
        self,
        c: QueueColumns,
        database: ServiceConnection,
        forget: Callable[[list[ClaimedJob]], None],
    ) -> None:
        self._columns = c
        self._database = database
        self._forget = forget
        self.done: list[ClaimedJob] = []
        """These can ride along with the next claim."""
        self._to_requeue: list[ClaimedJob] = []
        self._troubled: list[ClaimedJob] = []
        self._returned: deque[ClaimedJob] = deque()
        self._retry_at = 0.0

    def __bool__(self) -> bool:
        return bool(self.done or self._to_requeue or self._troubled)

    def add(self, jobs: list[ClaimedJob]) -> None:
        stored = []
        for job in jobs:
            if job.is_stored:
                stored.append(job)
            elif job.requeue is None:
                self.done.append(job)
            else:
                self._to_requeue.append(job)
        self._forget(stored)

    def write_requeues(self) -> None:
        """Write all that cannot ride along with a claim."""
        while self._returned:
            self._troubled.append(self._returned.popleft())
        if self._to_requeue:
            try:
                with self._database.transaction() as connection:
                    self._write(connection, self._to_requeue)
            except DBAPIError as error:
                self._set_aside(self._to_requeue, error)
            self._forget(self._to_requeue)
            self._to_requeue = []
        if self._troubled and time.monotonic() >= self._retry_at:
            self._write_troubled()

    def write_done(self) -> None:
        if self.done:
            try:
                with self._database.statement() as connection:
                    self._write(connection, self.done)
            except DBAPIError as error:
                self.done_failed(error)
            self.done_written()

    def delegate_done(self, offer: Callable[[Errand], bool]) -> None:
        """Have a large batch written beside the claim. A small one isn't worth a commit."""
        if len(self.done) >= _WORTH_A_COMMIT and offer(partial(self._write_beside, self.done)):
            self.done = []

    def _write_beside(self, jobs: list[ClaimedJob], database: ServiceConnection) -> None:
        """Runs in the completer's thread. All trouble goes back to the claimer's."""
        try:
            with database.statement() as connection:
                self._write(connection, jobs)
        except Exception:
            self._returned.extend(jobs)
        else:
            self._forget(jobs)

    def done_written(self) -> None:
        self._forget(self.done)
        self.done = []

    def done_failed(self, error: DBAPIError) -> None:
        self._set_aside(self.done, error)

    def report_lost(self, lost: int) -> None:
        if not lost:
            return
        logger.warning(
            "%d outcomes in %s were not accepted: the lease was lost, or they were written already",
            *(lost, self._columns.table.name),
        )

    def _set_aside(self, jobs: list[ClaimedJob], error: DBAPIError) -> None:
        if not (is_about_locks(error) or is_about_data(error)):
            raise error
        self._troubled += jobs
        jobs.clear()

    def _write(self, connection: Connection, jobs: list[ClaimedJob]) -> None:
        self.report_lost(outcomes.record(connection, self._columns, jobs))

    def _write_troubled(self) -> None:
        self._troubled = self._write_unlocked(self._troubled)
        self._retry_at = time.monotonic() + RETRY_LOCKED_AFTER

    def _write_unlocked(self, jobs: list[ClaimedJob]) -> list[ClaimedJob]:
        """Write the jobs whose rows nobody has locked, and return those still to be written."""
        c = self._columns
        try:
            with self._database.transaction() as connection:
                parameters = fencing.claim_parameters(c, jobs)
                ours = set(connection.scalars(fencing.lock(c, skip_locked=True), parameters))
                holding = set(connection.scalars(fencing.holding(c), parameters))
                self._write(connection, [jobs[position - 1] for position in ours])
        except DBAPIError as error:
            if is_about_locks(error):
                return jobs
            if not is_about_data(error):
                raise
            if len(jobs) > 1:
                half = len(jobs) // 2
                return self._write_unlocked(jobs[:half]) + self._write_unlocked(jobs[half:])
            return self._refused(jobs[0], error)
        waiting = [jobs[position - 1] for position in holding - ours]
        self._forget(list(set(jobs).difference(waiting)))
        return waiting

    def _refused(self, job: ClaimedJob, error: DBAPIError) -> list[ClaimedJob]:
        """A constraint or a trigger of the application's rejects this outcome."""
        logger.error("The outcome of job %s (%s) was refused: %s", job.id, job.task, error.orig)
        if job.requeue:  # left to its lease
            self._forget([job])
            return []
        job.requeue = Requeue(delay_after(DEFAULT_BACKOFF, job.attempt, error), Failure.of(error))
        return [job]
