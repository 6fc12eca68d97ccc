"""One queue as a worker sees it: what to claim from it next, and the claim itself."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sqla_queue.codec.failures import Failure
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db import citus
from sqla_queue.db.citus_commits import wait_for_nodes
from sqla_queue.db.citus_recovery import must_wait
from sqla_queue.db.precompiled import Rows, fetch
from sqla_queue.db.sqlstate import QUERY_CANCELED, is_refusal, sqlstate
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.runner import Runner
from sqla_queue.jobs import expiry, fencing, finish, large_arguments, leases, reclaiming
from sqla_queue.jobs.claim import new_token
from sqla_queue.jobs.failure_log import log_failure
from sqla_queue.jobs.refused_claims import passed_over
from sqla_queue.jobs.retry import UNRUN
from sqla_queue.worker.adopter import adopt_batch
from sqla_queue.worker.background import Background, Work
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.fairness import Lane
from sqla_queue.worker.held_jobs import RETRY_LOCKED_AFTER, HeldJobs
from sqla_queue.worker.limits import Limits
from sqla_queue.worker.pacing import Pacing
from sqla_queue.worker.passing_over import PassingOver
from sqla_queue.worker.payload_budget import PayloadBudget
from sqla_queue.worker.releaser import Releaser
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.statements import WorkStatements, claim_parameters
from sqla_queue.worker.surveyor import Surveyor

_RECOVERY_PAUSE = 0.05


def statements_for(definition: QueueDefinition, settings: WorkerSettings) -> WorkStatements:
    caps = {name: handler.max_attempts for name, handler in definition.handlers.items()}
    labelling, expiries = definition.labelling, definition.expiries
    return WorkStatements(definition.columns, caps, settings.queues, labelling, expiries)


class Consumer:
    """It belongs to the claimer's thread. Other threads only read `held` and call `hint()`."""

    _behind = 0
    """How much work may be ahead of that which it offers to the completer."""

    def __init__(
        self,
        definition: QueueDefinition,
        settings: WorkerSettings,
        database: ServiceConnection,
        completer: Background,
        sweeper: Background,
        budget: PayloadBudget,
        *,
        statements: WorkStatements | None = None,
        pacing: Pacing | None = None,
    ) -> None:
        self.definition = definition
        self.columns = c = definition.columns
        self._engine = definition.binds.engine
        self._database = database = definition.reach(database)
        self.held = HeldJobs(c, database, partial(self._offer, completer))
        self._settings = settings
        self._statements = statements or statements_for(definition, settings)
        self._limits = Limits(c, self._statements)
        self._budget = budget
        self._passing_over = PassingOver(c, self._statements, database, self.held.refused, settings)
        self._surveyor = Surveyor(
            definition,
            self._statements,
            self._limits,
            database,
            partial(self._offer, sweeper),
            # Releasing may follow a batch of completions, whose signals it then finds.
            Releaser(c, database, self.held.refused, partial(self._offer, completer, behind=1)),
            self._passing_over,
            pacing or Pacing(),
        )
        self._token_in_doubt: int | None = None
        """The token of a claim that was sent, until its answer has come."""
        self._is_clear = False
        """Whether `expects_more()` last found no job that a dead worker might still hold."""
        self.runners: Mapping[str, Runner] | None = None
        """By task. The claimer makes them when it first has a job to run."""
        self.hint = self._surveyor.pacing.hint

    @property
    def is_drained(self) -> bool:
        return not self.held and self._surveyor.found_nothing

    @property
    def is_idle(self) -> bool:
        """Whether no lane is known to have due jobs.

        A job that ends then calls for a survey, as it may have released jobs that waited for it.
        """
        return not self._surveyor.lanes

    @property
    def claimant(self) -> "Consumer":
        """Whose jobs `turn()` has returned. For a `Rota`, that is one of its tenants."""
        return self

    def containing_errors(self) -> AbstractContextManager[None]:
        """A block for work on this consumer's behalf. A tenant keeps its errors to itself."""
        return nullcontext()

    def ended(self, jobs: list[ClaimedJob]) -> None:
        self._is_clear = False
        self._budget.ended(jobs)
        self.held.ended(jobs)
        if self._limits.make_room(jobs) or self.is_idle:
            self.hint()

    def turn(self, slots: int) -> list[ClaimedJob]:
        """Write the outcomes that wait, and claim for up to `slots` slots."""
        surveyor, held = self._surveyor, self.held
        self._hand_back_claim_in_doubt()
        held.write_overdue()
        if self._passing_over and self._passing_over.retry():
            surveyor.start_over()
        if slots and time.monotonic() >= surveyor.due_at:
            if not surveyor.lanes:
                held.write_now()
            surveyor.survey()
        if not (slots and surveyor.lanes) or self._awaits_recovery():
            held.write_now()
            return []
        return self._claim(*surveyor.lanes.plan(slots))

    def pause(self, slots: int) -> float:
        """Return the seconds until the next turn, unless a job ends or a hint comes first."""
        if slots and self._surveyor.lanes:
            return 0.0
        longest = RETRY_LOCKED_AFTER if self.held.has_unwritten else 1.0
        return min(longest, self._surveyor.due_at - time.monotonic()) if slots else longest

    def isolate(self, job: ClaimedJob) -> bool:
        """Record in the job's row that it runs in isolation. See `worker/isolation.py`.

        Without that mark it could kill workers for ever, so if the mark is refused the job fails.
        """
        try:
            with self._database.statement() as connection:
                parameters = fencing.claim_parameters(self.columns, [job])
                connection.execute(leases.isolate(self.columns), parameters)
        except DBAPIError as error:
            if not is_refusal(error):
                raise
            job.fail(Failure.of(error), 0, fatal=True)
            log_failure(job, error, is_fatal=True)
        return job.requeue is None

    def expects_more(self, since: float) -> bool:
        """Whether a burst worker should stay although nothing is due.

        A worker that has not reported for `since` seconds may be dead. Its jobs will then come free
        when their leases run out, and the burst should run them too.
        """
        c, refused, block = self.columns, self.held.refused, self._database.transaction
        lapsed = reclaiming.expired(block, c, refused.reclaim)
        reclaimed = reclaiming.take_back(block, c, refused.reclaim, lapsed)
        reclaimed += self._passing_over.retry(is_last=True)
        with block() as connection:
            expired = expiry.cancel_late(connection, self.columns, self.definition.expiries)
            may_lapse = connection.scalar(
                self._statements.held_by_silent_worker,
                {"silent_for": since} | passed_over(c, refused.reclaim, refused.outcome),
            )
        has_changed = bool(reclaimed or expired or adopt_batch(self._database, c))
        # Another worker may have reclaimed the jobs just before this check. So the answer is no
        # only after two clear checks, with a survey between them.
        was_clear, self._is_clear = self._is_clear, not (has_changed or may_lapse)
        if has_changed or (self._is_clear and not was_clear):
            self._surveyor.start_over()
        return not (was_clear and self._is_clear)

    def _offer(self, service: Background, work: Work, *, behind: int = 0) -> bool:
        reach, behind = self.definition.reach, max(behind, self._behind)
        return service.offer(self._engine, lambda database: work(reach(database)), behind)

    def _awaits_recovery(self) -> bool:
        if not citus.is_known(self._engine.dialect):
            return False
        with self._database.bare() as connection:
            if is_waiting := must_wait(connection, self.columns, recovers=True):
                time.sleep(_RECOVERY_PAUSE)  # with due jobs, the claimer makes no pause of its own
        return is_waiting

    def _claim(self, lanes: list[Lane], limit: int) -> list[ClaimedJob]:
        budget, task, began = self._budget, lanes[0].handler.name, time.monotonic()
        limit, token = budget.fitting(task, limit), new_token()
        self._token_in_doubt = token
        try:
            claimed = self._take(lanes, limit, token)
        except DBAPIError as error:
            self._slow_down_if_timed_out(error)
            self._passing_over.claim_failed(error, self._parameters(lanes, limit, token))
            claimed = None
        jobs, taken = claimed or ([], [])
        if (c := self.columns.as_jobs) and (lacking := large_arguments.lacking(jobs)):
            try:
                with self._database.statement() as connection:
                    large_arguments.restore(connection, c, lacking)
            except DBAPIError as error:
                self._slow_down_if_timed_out(error)
                raise  # the token is still in doubt, and so the jobs are handed back
        self._token_in_doubt = None
        if claimed is None:
            return []
        self.held.claimed(jobs)
        if jobs and citus.is_known(self._engine.dialect):
            # The jobs are ours and have to start, even if the connection is lost now.
            with suppress(DBAPIError, OSError), self._database.bare() as connection:
                wait_for_nodes(connection)
        self.held.refused.claim.passes += len(jobs)
        # A lane has not run dry if it was the size of its jobs that ended the claim.
        is_full = budget.claimed(task, jobs, time.monotonic() - began)
        self._surveyor.claimed(lanes, taken, len(jobs) if is_full else limit)
        return jobs

    def _slow_down_if_timed_out(self, error: DBAPIError) -> None:
        if sqlstate(error) == QUERY_CANCELED and not is_refusal(error):
            self._budget.slow_down()

    def _take(
        self, lanes: list[Lane], limit: int, token: int
    ) -> tuple[list[ClaimedJob], list[int]] | None:
        """Return `None` if a completion failed, and the claim was rolled back with it."""
        is_limited = any(lane.handler.limit for lane in lanes)
        # Citus would split the joint statement up, and then refuse the claim's join by address.
        if (is_limited and self._limits.is_tight(lanes)) or citus.is_known(self._engine.dialect):
            self.held.write_now()
        claim = self._execute_within_limits if is_limited else self._execute
        block = self._database.transaction if is_limited else self._database.statement
        rows = self.held.write_done_with(partial(claim, lanes, limit, token), block())
        # The commit may be refused, so the lanes move on only after it.
        return None if rows is None else self._read(rows, lanes, token)

    def _parameters(self, lanes: list[Lane], limit: int, token: int) -> dict[str, Any]:
        parameters = claim_parameters(self.columns, lanes, limit, token, self._settings)
        parameters["claim_bytes"] = self._budget.next_claim
        parameters |= self._passing_over.parameters
        return parameters

    def _execute(
        self,
        lanes: list[Lane],
        limit: int,
        token: int,
        connection: Connection,
        done: list[ClaimedJob],
    ) -> Rows:
        """Claim from the lanes and, in the same statement, complete the `done` jobs."""
        c = self.columns
        parameters = self._parameters(lanes, limit, token)
        statements = self._statements.suiting(parameters)
        if not done:
            return fetch(connection, statements.claim, parameters)
        parameters |= finish.completion_parameters(c, done, [job.result for job in done])
        *rows, tally = fetch(connection, statements.complete_and_claim, parameters)
        self.held.report_lost(finish.count_lost(connection, c, done, tally[0]))
        return rows

    def _execute_within_limits(
        self,
        lanes: list[Lane],
        limit: int,
        token: int,
        connection: Connection,
        done: list[ClaimedJob],
    ) -> Rows:
        self._limits.restrict(connection, lanes)
        if not (done or any(lane.take for lane in lanes)):
            return []
        rows = self._execute(lanes, limit, token, connection, done)
        taken = Counter(map(itemgetter(0), rows))
        self._limits.record(connection, {lanes[at - 1]: jobs for at, jobs in taken.items()})
        return rows

    def _read(
        self, rows: Rows, lanes: list[Lane], token: int
    ) -> tuple[list[ClaimedJob], list[int]]:
        """Return the claimed jobs and each lane's count, and move each lane on to its last job."""
        jobs: list[ClaimedJob] = []
        taken, make = [0] * len(lanes), ClaimedJob.from_row
        for position, its_rows in groupby(rows, itemgetter(0)):
            lane = lanes[position - 1]
            its_jobs = [make(row, token, lane.queue) for row in its_rows]
            if lane.batching:
                for job in its_jobs:
                    job.lane = lane.id
            lane.due, lane.key = its_jobs[-1].due, its_jobs[-1].key
            taken[position - 1] += len(its_jobs)
            jobs += its_jobs
        return jobs, taken

    def _hand_back_claim_in_doubt(self) -> None:
        """A claim whose answer was lost may have committed, so hand back any jobs it took."""
        if (token := self._token_in_doubt) is None:
            return
        with self._database.statement() as connection:
            keys = connection.execute(fencing.claimed_with(self.columns), {"token": token}).all()
        self.held.hand_back_running([ClaimedJob.unread(tuple(key), token) for key in keys], UNRUN)
        self._token_in_doubt = None
        self.hint()
