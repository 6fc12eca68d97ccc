"""Tying a handler's own transaction to its claims, so that it commits only while they hold."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import InstanceState

from sqla_queue.connections.retrying import brief
from sqla_queue.db.sqlstate import is_about_a_table, is_rule
from sqla_queue.errors import LeaseLost, Snooze
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.waiting import wait_for
from sqla_queue.jobs import fencing, finish, steps
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.status import Status

_LOST = "The job was cancelled or lost its lease, so its writes are undone"
_PAUSE_FOR_TABLE = 10.0


class CompletionImpossible(Snooze):
    """No job could be completed now, as without a privilege on history, so it costs no attempt."""

    def __str__(self) -> str:
        return f"No job can be completed: {brief(self.__cause__)}" if self.__cause__ else ""


class Claims:
    def __init__(self, c: QueueColumns, jobs: Sequence[ClaimedJob]) -> None:
        self._columns = c
        self._jobs = jobs
        self._deleted_row: InstanceState[Any] | None = None

    def refuse_cancelled(self) -> None:
        """The rest of a batch then runs again without the cancelled jobs."""
        if any(job.cancelled for job in self._jobs):
            raise LeaseLost(_LOST)

    def pin(self, connection: Connection, *, is_async: bool) -> None:
        """Keep the claims without renewals, for a transaction that has one snapshot throughout.

        Such a transaction cannot complete a job whose row was updated after it began. That is
        what a cancel wants, but a renewal must not do it.
        """
        for job in self._jobs:
            job.has_snapshot = True
        # A renewal that is already under way has to commit before the snapshot is taken.
        for job in self._jobs:
            if job.renewal:
                wait_for(job.renewal, is_async=is_async)
        parameters = fencing.claim_parameters(self._columns, self._jobs)
        connection.execute(fencing.pin(self._columns), parameters).close()

    def unpin(self) -> None:
        for job in self._jobs:
            job.has_snapshot = False

    def hold(self, connection: Connection) -> None:
        """Lock the claims for a commit in the middle of a run, or raise if one is gone."""
        held = self._lock(connection)
        for position, job in enumerate(self._jobs, 1):
            if position not in held:
                self._missing(job)
                self.refuse_cancelled()

    def write_step(self, connection: Connection, step: steps.Step) -> None:
        [job], c = self._jobs, self._columns.as_jobs
        assert c
        if not steps.write(connection, c, [(job, step)]):
            job.cancelled = True
        self.refuse_cancelled()

    def complete(self, connection: Connection, done: list[ClaimedJob], *, is_steered: bool) -> None:
        results = [job.result for job in done]
        try:
            finished = finish.complete(
                connection, self._columns, done, results, is_steered=is_steered
            )
        except DBAPIError as error:
            if is_about_a_table(error):
                raise CompletionImpossible(_PAUSE_FOR_TABLE) from error
            if len(done) == 1 and is_rule(error):
                done[0].is_completion_refused = True
            raise
        for job in done:
            if job.key not in finished:
                self._missing(job)
            elif finished[job.key].status == Status.CANCELLED:
                job.cancelled = True
        self.refuse_cancelled()

    def note_deleting(self, connection: Connection, state: InstanceState[Any]) -> None:
        """No row will be left to fence the completion, so check the claim now, under a lock."""
        is_own_row = state.mapper.isa(self._columns.mapper) and state.identity == self._jobs[0].key
        if is_own_row and self._lock(connection):
            self._deleted_row = state

    def _lock(self, connection: Connection) -> set[int]:
        parameters = fencing.claim_parameters(self._columns, self._jobs)
        return set(connection.scalars(fencing.lock(self._columns, skip_locked=False), parameters))

    def _missing(self, job: ClaimedJob) -> None:
        if self._columns.as_jobs:
            job.cancelled = True
        elif not (self._deleted_row and self._deleted_row.was_deleted):  # a rollback undoes that
            # If the claim holds after the rollback, this counts as a failure, so it cannot loop.
            raise LeaseLost(
                "The row lost its lease, or its handler deleted it by other means than "
                "ctx.session.delete(), so the handler's writes are undone"
            )
