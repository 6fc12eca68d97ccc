"""The jobs that a worker holds, from their claim until their outcome is in the database.

Outcomes are written in batches, to save commits:

- Completions go in the same statement as the next claim. They are written alone if no claim is
  coming, and by the completer if they are many.
- Requeues take a transaction, which the completer shares with completions while claims go on.

One locked row or one violated constraint fails a whole batch. Such a batch is set aside, and its
rows are then written as they come free, so that one bad row holds up no other. A job whose outcome
is refused dies, or else stays held until the write is allowed, so its handler need not run again.
After any other error the batch is kept and written again, which is harmless as writes are fenced.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from operator import attrgetter, countOf
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sqla_queue.codec.failures import Failure
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.sqlstate import is_about_a_row, is_about_locks, is_rule
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.jobs import fencing, outcomes
from sqla_queue.jobs.backoff import DEFAULT_BACKOFF, delay_after
from sqla_queue.jobs.failure_log import log_failure
from sqla_queue.jobs.refusals import MOST_REFUSED, Refusals, Refused, RefusedRows, end
from sqla_queue.jobs.retry import HANDED_BACK, Requeue
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.background import Work
from sqla_queue.worker.service import logger

T = TypeVar("T")

_requeue = attrgetter("requeue")

RETRY_LOCKED_AFTER = 0.1
_WORTH_A_COMMIT = 50
"""Fewer completions than this cost less as part of a claim than in a commit of their own."""
_LONGEST_UNWRITTEN = 0.05
"""Seconds for which requeues may wait for a busy completer."""
_WARY_FOR = 10.0
"""Seconds for which writes first check for locks, after one has waited for a row in vain. The same
transaction may hold many more running jobs, and each wait would hold up all claims."""
_GIVE_UP_AFTER = 60.0
"""Seconds after which a refused outcome counts as a failed attempt, if nothing shows whose fault
it is. Until then the job takes up room under its limit, and holds up its serial key."""


class HeldJobs:
    """The held jobs of one queue.

    It belongs to the claimer's thread, but any thread may count the jobs or take a `snapshot()`.
    """

    def __init__(
        self,
        c: QueueColumns,
        database: ServiceConnection,
        offer_to_completer: Callable[[Work], bool],
    ) -> None:
        self._columns = c
        self._database = database
        self._offer_to_completer = offer_to_completer
        self._jobs: set[ClaimedJob] = set()
        self._done: list[ClaimedJob] = []
        self._to_requeue: list[ClaimedJob] = []
        self._set_aside: deque[ClaimedJob] = deque()  # the completer's thread appends too
        self._retry_at = self._wary_until = self._requeue_by = 0.0
        self.refused = RefusedRows(c)
        self._refusals: Refusals[ClaimedJob] = self.refused.outcome

    def __len__(self) -> int:
        """The jobs that are worth waiting for, which those with a refused outcome are not."""
        return max(0, len(self._jobs) - len(self._refusals))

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
        if not self._to_requeue:
            self._requeue_by = time.monotonic() + _LONGEST_UNWRITTEN
        for job in jobs:
            if job.is_stored:
                stored.append(job)
            elif job.requeue is None:
                self._done.append(job)
            else:
                if job.is_completion_refused:
                    self._make_fatal(job, job.requeue)
                self._to_requeue.append(job)
        self._jobs.difference_update(stored)
        self._refusals.passes += len(stored)

    def hand_back_running(self, jobs: Sequence[ClaimedJob], requeue: Requeue = HANDED_BACK) -> None:
        """Give jobs back to the queue although their handlers have not returned."""
        copies = [job.handed_back_copy(requeue) for job in jobs]
        self._jobs.difference_update(jobs)
        self._jobs.update(copies)
        self._to_requeue += copies

    def write_overdue(self) -> None:
        """Write the outcomes that cannot wait for a claim, or that are due for another try."""
        if time.monotonic() < self._wary_until and (ended := self._done + self._to_requeue):
            self._done, self._to_requeue = [], []
            self._attempt(ended)
        if self._to_requeue and time.monotonic() >= self._requeue_by:
            self.write_now()
        if self._set_aside and time.monotonic() >= self._retry_at:
            self._retry_set_aside()
        if self._refusals:
            self._retry_refused()

    def let_go(self) -> None:
        """Make a last try at the refused outcomes, as the worker is stopping."""
        self._attempt(self._refusals.unjudged())
        for refused in self._refusals.rows:
            if not refused.is_blamed:
                self._end(refused, fatal=False)

    def write_now(self) -> None:
        """Write all outcomes, without a claim."""
        if self._to_requeue:
            self._write(self._to_requeue, self._database.transaction(), self._record)
        if self._done:
            self._write(self._done, self._database.statement(), self._record)

    def offer_done(self) -> None:
        """Leave all outcomes to the completer, unless it is busy."""
        if self._offer(self._done + self._to_requeue):
            self._done, self._to_requeue = [], []

    def write_done_with(
        self,
        claim: Callable[[Connection, list[ClaimedJob]], T],
        block: AbstractContextManager[Connection],
    ) -> T | None:
        """Run, in `block`, a claim that also completes the jobs it is given, which may be none.

        Return what `claim` returns, or `None` if the completions made the statement fail.
        """
        if len(self._done) >= _WORTH_A_COMMIT:
            self.offer_done()
        elif self._offer(self._to_requeue):
            self._to_requeue = []
        return self._write(self._done, block, claim)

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
            if not (batch and (is_about_locks(error) or is_about_a_row(error))):
                raise
            if is_about_locks(error) and is_about_a_row(error):
                self._wary_until = time.monotonic() + _WARY_FOR
            self._set_aside.extend(batch)
            batch.clear()
            return None
        # Behind a pooler the block commits as it ends, so the jobs are held until then.
        self._jobs.difference_update(batch)
        self._refusals.passes += countOf(map(_requeue, batch), None)
        batch.clear()
        return result

    def _offer(self, batch: list[ClaimedJob]) -> bool:
        return bool(batch) and self._offer_to_completer(partial(self._write_on_completer, batch))

    def _write_on_completer(self, batch: list[ClaimedJob], database: ServiceConnection) -> None:
        """This runs in the completer's thread, which leaves every retry to the claimer's."""
        try:
            block = database.transaction if any(map(_requeue, batch)) else database.statement
            self._write(batch, block(), self._record)
        except Exception:
            self._set_aside.extend(batch)

    def _record(self, connection: Connection, jobs: list[ClaimedJob]) -> None:
        self.report_lost(outcomes.record(connection, self._columns, jobs))

    def _retry_set_aside(self) -> None:
        self._attempt([self._set_aside.popleft() for _ in range(len(self._set_aside))])
        self._retry_at = time.monotonic() + RETRY_LOCKED_AFTER

    def _retry_refused(self) -> None:
        if self._attempt(due := set(self._refusals.due())):
            for each in self._refusals.rows:
                is_overdue = each.claim in due and time.monotonic() > each.since + _GIVE_UP_AFTER
                if is_overdue and not each.is_blamed and is_rule(each.error):
                    self._end(each, fatal=False)
        if len(self._refusals) >= MOST_REFUSED:
            raise self._refusals.rows[-1].error

    def _attempt(self, jobs: Collection[ClaimedJob]) -> int:
        try:
            return self._refusals.attempt(list(jobs), self._write_unlocked, self._end)
        finally:
            for job in filter(self._jobs.__contains__, jobs):
                if job in self._refusals:
                    job.payload = ""  # it may be held for long, outside the memory budget
                else:
                    self._set_aside.append(job)

    def _write_unlocked(self, jobs: list[ClaimedJob]) -> int:
        """Write the jobs whose rows nobody has locked, and return how many were completions."""
        c = self._columns
        try:
            with self._database.transaction() as connection:
                parameters = fencing.claim_parameters(c, jobs)
                ours = set(connection.scalars(fencing.lock(c, skip_locked=True), parameters))
                holding = set(connection.scalars(fencing.holding(c), parameters))
                self._record(connection, [jobs[position - 1] for position in ours])
        except DBAPIError as error:
            if is_about_locks(error) and not is_about_a_row(error):
                return 0
            raise
        waiting = [jobs[position - 1] for position in holding - ours]
        self._jobs.difference_update(set(jobs).difference(waiting))
        return sum(jobs[position - 1].requeue is None for position in ours)

    def _make_fatal(self, job: ClaimedJob, requeue: Requeue) -> None:
        """Another run would be refused as well, unless the rule is one that refuses every job."""
        is_retried = not (requeue.fatal or requeue.free) and job.attempt < job.max_attempts
        if is_retried and self._refusals.take_credit():
            job.requeue = replace(requeue, fatal=True)
            logger.error("Job %s (%s) is dead, as its completion was refused", job.id, job.task)

    def _end(self, refused: Refused[ClaimedJob], *, fatal: bool = True) -> bool | None:
        """Store the refusal as the job's error, above the handler's own if there was one."""
        job, error = refused.claim, refused.error
        own = job.requeue and job.requeue.failure
        failure = Failure(Failure.of(refused.message).message, own.traceback if own else None)
        delay = delay_after(DEFAULT_BACKOFF, job.attempt, error)
        requeue = Requeue(delay, failure, free=not (fatal or is_rule(error)), fatal=fatal)
        if has_ended := end(self._database.transaction, self._columns, "processing", job, requeue):
            self._jobs.discard(job)
            self._refusals.forget(job)
            if not requeue.free:
                log_failure(job, error, is_fatal=fatal)
        return has_ended
