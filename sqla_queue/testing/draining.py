"""Running jobs for real, inside a test's own transaction."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

from sqlalchemy import CTE, ColumnElement, Connection, Executable, Update, func, null, select
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state

from sqla_queue import options as check
from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import (
    NOW,
    AnyRow,
    constant,
    epoch,
    from_now,
    has_status,
    one_of,
    update_queue,
)
from sqla_queue.db.keys import is_not_among, key_parameters, key_types, same_row
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.savepoints import savepoint
from sqla_queue.db.sessions import SessionFunction, connection_for
from sqla_queue.db.sqlstate import is_refusal
from sqla_queue.durations import Duration
from sqla_queue.errors import Snooze
from sqla_queue.handling import own_columns
from sqla_queue.handling.job import ClaimedJob, claimed_columns
from sqla_queue.handling.lost_updates import RowChanged
from sqla_queue.handling.observers import tell
from sqla_queue.handling.sessions import session_factory
from sqla_queue.handling.steps import Suspended
from sqla_queue.jobs import claim, dead_hooks, expiry, large_arguments, outcomes
from sqla_queue.jobs.adoption import adopt
from sqla_queue.jobs.claim import pick_in_order
from sqla_queue.jobs.fencing import Claim
from sqla_queue.jobs.refusals import Refusals, bury
from sqla_queue.jobs.refused_claims import RefusedClaims, claims_of, passed_over
from sqla_queue.jobs.signals import release_waiting
from sqla_queue.queries import records
from sqla_queue.queries.records import JobRecord
from sqla_queue.schema.checks import EARLIEST
from sqla_queue.schema.columns import Key, QueueColumns
from sqla_queue.testing.hosting import hosting, run_async
from sqla_queue.testing.own_sessions import sessions_kept_apart
from sqla_queue.testing.schedule_clock import ScheduleClock
from sqla_queue.testing.step_clock import StepClock
from sqla_queue.testing.tenants import Translator
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.router import Router

_LEASE = 3600


@SessionFunction
def drain(
    session: Session,
    /,
    *queues: BaseQueue,
    advance: Duration = 0,
    schedules: bool | None = None,
    raise_errors: bool = True,
    max_runs: int = 10_000,
) -> list[JobRecord]:
    """Run every job that is due, one at a time, and return each as its run left it.

    Handlers work in savepoints of the session's transaction. With `advance`, that much time
    passes for the jobs, which run as they come due. A handler's error is recorded as a worker
    would record it, and then raised unless `raise_errors` is false. So is the database's refusal to
    write a job's row, once the other jobs have run.

    Stored schedules tick unless `schedules` is false, and `cron=` tasks only if it is true. They
    would otherwise run in every test that happens to pass their time of day.

    With `schemas=`, it runs the jobs of the schema that the session translates to, or else of all.
    """
    if not queues:
        raise TypeError("Name the queues to drain: drain(session, jobs)")
    left = timedelta(seconds=check.seconds(advance, "advance"))
    crons = schedules is not None and check.flag(schedules, "schedules")
    session.flush()
    is_async = connection_for(session, queues[0]._columns).dialect.is_async
    ran: list[JobRecord] = []
    with ExitStack() as stack:
        definitions = stack.enter_context(hosting(queues, is_async=is_async))
        stack.callback(_show_changes, session, is_async=is_async)
        translator = stack.enter_context(Translator(session))
        parts = [part for each in definitions for part in translator.parts(each)]
        drains = [_Drain(session, translator, each, raise_errors) for each in parts]
        tables = {each.table: each for each in drains}
        clocks = {
            table: ScheduleClock(each.connection, jobs)
            for table, each in tables.items()
            if (jobs := each.columns.as_jobs) and schedules is not False
        }
        while True:
            gaps = [left]
            for each in drains:
                if clock := clocks.get(each.table):
                    gaps += each.tick(clock, crons=crons)
            count = len(ran)
            while just_ran := [record for each in drains for record in each.run_next()]:
                ran += just_ran
                if len(ran) > max_runs:
                    raise AssertionError(f"Still draining after {max_runs:,} runs: raise max_runs")
            if len(ran) > count:  # the handlers may have changed schedules
                continue
            if not left:
                for each in drains:
                    each.raise_refusal()
                return ran
            step = min(gaps + [gap for each in drains for gap in each.time_to_next()])
            for table, each in tables.items():
                each.let_pass(step.total_seconds())
                if table in clocks:
                    clocks[table].let_pass(each.connection, step)
            left -= step


@lru_cache(maxsize=32)
def _claiming(
    c: QueueColumns,
    label: Callable[[], ColumnElement[Any]],
    tasks: tuple[tuple[str, int, float | None], ...],
    only: str | None,
    limit: int,
) -> tuple[Update, CTE, ColumnElement[int]]:
    """The claim, its picked rows and its caps, for tasks with their `max_attempts` and `expires`.

    It takes far longer to build than a job takes to run.
    """
    names = [name for name, _, _ in tasks]
    task = c.task_or(constant("".join(names)))
    caps = claim.by_task(task, {name: cap for name, cap, _ in tasks})
    in_time = expiry.in_time(c, {name: expires for name, _, expires in tasks if expires})
    is_ours = one_of(task, names if only is None else [only])
    picked = pick_in_order(c, [is_ours, is_not_among(c, "passed_over"), *in_time], limit)
    returned = (c.queue_in(c.table), *claimed_columns(c, task, picked), label().label("lane"))
    return claim.lease(c, picked, caps).returning(*returned), picked, caps


class _Drain:
    def __init__(
        self,
        session: Session,
        translator: Translator,
        definition: QueueDefinition,
        raise_errors: bool,
    ) -> None:
        self.columns = c = definition.columns
        self.table = (definition.schema, c.table)
        self._session = session
        self._translator = translator
        self._definition = definition
        self._raise_errors = raise_errors
        self._errors: list[BaseException] = []
        self._router = Router(c.as_jobs, self._definition, ()) if c.as_jobs else None
        self._steps = StepClock(c.as_jobs) if c.as_jobs else None
        self._expiries = self._definition.expiries
        # These last as long as a worker's, since a job's free retries are counted for each.
        self._environments = {
            each: definition.environment(partial(self._open_session, each), is_async=each)
            for each in (False, True)
        }
        self._refused_claims = Refusals[Claim](c, "its claim", credit=math.inf)
        self._refused_outcomes = Refusals[ClaimedJob](c, "its outcome", credit=math.inf)
        if (declared := self._definition.dead_hooks) and declared.hooks:
            declared.record(self.connection)
            dead_hooks.enqueue_missed(self.connection, c, [])

    @property
    def connection(self) -> Connection:
        """Looked up each time, as a handler's services may commit the test's own session."""
        return self._translator.connection(self._definition)

    def raise_refusal(self) -> None:
        error = self._refused_claims.latest_error or self._refused_outcomes.latest_error
        if error and self._raise_errors:
            raise error

    def run_next(self) -> list[JobRecord]:
        c, connection = self.columns, self.connection
        while expiry.cancel_late(connection, c, self._expiries):
            pass
        while adopt(connection, c) or (c.as_jobs and release_waiting(connection, c.as_jobs)):
            pass
        if self._router:
            self._router.route_all(connection)
        if not (jobs := self._claim(None, 1)):
            return []
        handler = self._definition.handlers[jobs[0].task]
        if handler.batch_size and handler.batch_size > 1:
            jobs += self._claim(jobs[0].task, handler.batch_size - 1)
        if handler.takes_context or self._definition.around:
            own_columns.read(connection, c, jobs)
        hooks = [*self._definition.around, self._noting_errors]
        environment = self._environments[handler.is_async]
        runner = self._definition.runner(handler, hooks, environment)
        with sessions_kept_apart(connection, self._session):
            if handler.is_async:
                call = runner.run_async(jobs)
                run_async(call, environment.host, is_async=connection.dialect.is_async)
            else:
                runner.run(jobs)
        tell(self._definition.observers, jobs)
        self._refused_outcomes.attempt(
            [job for job in jobs if not job.is_stored],
            self._record,
            partial(bury, self._block, c, "processing"),
        )
        if self._errors and self._raise_errors:
            raise self._errors[0]
        found = [record for job in jobs if (record := records.get(self.connection, c, job.key))]
        if self._steps and handler.takes_context:
            return [self._steps.with_steps(self.connection, record) for record in found]
        return found

    def tick(self, clock: ScheduleClock, *, crons: bool) -> Sequence[timedelta]:
        return clock.tick(self.connection, self._definition, crons=crons)

    def time_to_next(self) -> Sequence[timedelta]:
        c = self.columns
        future = select(epoch(c.run_at) - epoch(NOW)).where(
            has_status(c, "pending"), c.run_at > NOW
        )
        gaps = self.connection.scalars(future.order_by(c.run_at).limit(1))
        return [timedelta(seconds=gap) for gap in gaps]

    def let_pass(self, seconds: float) -> None:
        """The database's clock cannot be set, so the jobs' times move the other way."""
        c, passed = self.columns, from_now(seconds) - NOW
        times = (c.run_at, c.enqueued_at)
        earlier = update_queue(
            c, {time: as_subquery(func.greatest(time - passed, EARLIEST)) for time in times}
        )
        given = earlier.where(same_row(c, unnest("rows", key_types(c))))

        def move(keys: list[Key]) -> None:
            with self._block():
                self.connection.execute(given, key_parameters("rows", c, keys))

        waiting = select(*c.keys).where(one_of(c.status, ["pending", "waiting"]))
        narrow([tuple(key) for key in self.connection.execute(waiting)], move, is_refusal)
        if self._steps:
            self._steps.let_pass(self.connection, passed)

    def _block(self) -> AbstractContextManager[Connection]:
        return savepoint(self.connection)

    def _record(self, jobs: list[ClaimedJob]) -> int:
        with self._block():
            return len(jobs) - outcomes.record(self.connection, self.columns, jobs)

    def _claim(self, task: str | None, limit: int) -> list[ClaimedJob]:
        c, definition = self.columns, self._definition
        if not definition.handlers:
            return []
        tasks = tuple((name, h.max_attempts, h.expires) for name, h in definition.handlers.items())
        label = definition.labelling.expression if definition.labelling else null
        claimed, picked, caps = _claiming(c, label, tasks, task, limit)
        token = claim.new_token()
        parameters = claim.lease_parameters(_LEASE, "drain", token)

        def execute(statement: Executable) -> Sequence[AnyRow]:
            with self._block():
                given = parameters | passed_over(c, self._refused_claims)
                return self.connection.execute(statement, given).all()

        def claim_given() -> Update:
            return claim.lease(c, claim.pick_given(c), caps)

        refused = RefusedClaims(c, self._refused_claims, self._block, claim_given, parameters)
        jobs = []
        for row in refused.despite(
            partial(execute, claimed), lambda: execute(claims_of(c, picked))
        ):
            jobs.append(ClaimedJob.from_row(row[:-1], token, queue=row[0]))
            jobs[-1].lane, jobs[-1].schema = row.lane, self._definition.schema
        if c.as_jobs and (lacking := large_arguments.lacking(jobs)):
            large_arguments.restore(self.connection, c.as_jobs, lacking)
        return sorted(jobs, key=lambda job: (job.due, job.key))

    def _open_session(self, is_async: bool) -> Any:
        """The application's kind of session, on the test's connections."""
        maker, outer = self._definition.binds.maker(is_async=is_async), self._session

        def get_bind(_: Session, mapper: Any = None, **arguments: Any) -> Connection:
            return outer.connection(bind_arguments={"mapper": mapper, **arguments})

        joined = {"bind": None, "binds": None, "join_transaction_mode": "create_savepoint"}
        return session_factory(maker, is_async=is_async, get_bind=get_bind, **joined)()

    @contextmanager
    def _noting_errors(self, _: object) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Snooze | RowChanged | Suspended):
                self._errors.append(error)
            raise


def _show_changes(session: Session, *, is_async: bool) -> None:
    session.expire_all()
    # An async session cannot load an expired attribute on access, so load them all now.
    if is_async:
        for state in map(instance_state, list(session)):
            session.get(state.mapper, state.identity)
