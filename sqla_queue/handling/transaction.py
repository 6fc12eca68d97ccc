"""One run's transaction, which commits only together with its job's completion.

It takes a connection only when the handler runs SQL. Until then, the worker's committer loads the
job's rows and writes its changes, together with those of other jobs.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from greenlet import getcurrent, greenlet
from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Mapper, SessionTransaction, object_session
from sqlalchemy.orm.exc import StaleDataError
from sqlalchemy.util import greenlet_spawn

from sqla_queue import internals
from sqla_queue.codec.references import Reference
from sqla_queue.connections import tracking
from sqla_queue.errors import TransactionError
from sqla_queue.handling import fencing, listeners
from sqla_queue.handling.environment import Environment
from sqla_queue.handling.failures import MOST_FREE_RETRIES, commit_refusal
from sqla_queue.handling.guard import Guard
from sqla_queue.handling.hot_rows import HotRows, RowName
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.job_session import JobSession, refuse_use
from sqla_queue.handling.lost_updates import RowChanged
from sqla_queue.handling.row_arguments import RowArgument, RowArguments
from sqla_queue.handling.timeout import Timeout
from sqla_queue.operations import buffer
from sqla_queue.operations.announce import has_announced
from sqla_queue.operations.sessions import connection_for, engine_for, sync_session
from sqla_queue.operations.sqlstate import SERIALIZATION_FAILURE, sqlstate
from sqla_queue.schema.mixins import QueueMixin

_BRANCHES_END_WITHIN = 5.0
_MOST_FLUSHES = 100


class JobTransaction:
    def __init__(
        self,
        environment: Environment,
        jobs: Sequence[ClaimedJob],
        timeout: Timeout,
        hot_rows: HotRows,
        *,
        commits: bool,
    ) -> None:
        self.environment = environment
        self.jobs = jobs
        self.timeout = timeout
        self.commits = commits
        self.guards: list[Guard] = []
        """One for each connection that the session holds."""
        self.engine: Engine | None = None
        """That of the latest connection."""
        self.checkouts: list[Any] = []
        """Weak references to the connections that the job has taken from any pool."""
        self.verdict: BaseException | None = None
        """What the run has to end with, even if the handler catches it."""
        self.connect_error: BaseException | None = None
        self.is_completing = self.has_ended = False
        self._hot_rows = hot_rows
        self._session: Any = None
        self._sync_session: JobSession | None = None
        self._rows: RowArguments | None = None
        self._turns: list[RowName] = []
        self._claims = fencing.Claims(environment.columns, jobs)
        self._branches: dict[asyncio.Task[Any] | None, greenlet] = {}
        self._done: list[ClaimedJob] = []
        """The jobs that the commit under way completes."""
        self._may_share = self._has_enqueued = False

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def session(self) -> Any:
        if self._session is None:
            if self.has_ended:
                refuse_use()
            self._session = self.environment.open_session()
            session = self._sync_session = sync_session(self._session)  # type: ignore[assignment]
            session.job_transaction = self  # type: ignore[attr-defined]
        return self._session

    @property
    def sync_session(self) -> JobSession:
        return self._sync_session or (self.session and self._sync_session)  # type: ignore[return-value]

    @property
    def can_wait(self) -> bool:
        """May it wait for a connection without a limit?"""
        return not (self.guards or self.has_ended or all(job.cancelled for job in self.jobs))

    # Row arguments

    def load(self, calls: Sequence[dict[str, Any]], references: Mapping[str, Reference]) -> None:
        """Replace the keys in these keyword arguments with instances."""
        session, hot = self.sync_session, self._hot_rows
        rows = RowArguments(session, calls, references)
        is_rerun = any(job.conflicts for job in self.jobs)
        if is_rerun or hot:
            for row in rows.rows:
                row.wants_lock |= is_rerun or row.name in hot
        with self.timeout.paused():
            if locked := [row for row in rows.rows if row.wants_lock]:
                self._lock(rows, locked)
                rows.load_rest()
            else:
                self._load_unlocked(rows)
        rows.hand_over()
        self._rows = rows

    def _lock(self, rows: RowArguments, locked: list[RowArgument]) -> None:
        self._hot_rows.add([row.name for row in locked if row.name in self._hot_rows])
        for name in dict.fromkeys(row.name for row in locked):
            self.environment.activity.turns.take(name, is_async=self.environment.is_async)
            self._turns.append(name)
        try:
            rows.lock()
        except Exception as error:
            if sqlstate(error) == SERIALIZATION_FAILURE:  # the handler hasn't begun
                raise RowChanged from error
            raise
        self.refuse_cancelled()
        for row in locked:
            row.is_locked = True

    def _load_unlocked(self, rows: RowArguments) -> None:
        session, sharing = self.sync_session, self.environment.sharing
        if self.guards:  # a hook has begun the transaction, and may have set it up
            rows.load_rest()
            return
        if sharing is not None and listeners.observed(session).isdisjoint(listeners.LOAD):
            sharing.load(session, rows.rows, is_async=self.environment.is_async)
        rows.load_rest()
        must_stay = any(guard.has_written or guard.has_snapshot for guard in self.guards)
        if self.guards and not must_stay and internals.is_clean(session):
            self._end_unused()
            session.begin()

    def _end_unused(self) -> None:
        """Give the connection back. Unlike a rollback, closing leaves the instances loaded."""
        if transaction := self.sync_session.get_transaction():
            transaction.close()

    def flush(self, flush: Callable[[], None]) -> None:
        session, rows = self.sync_session, self._rows
        if internals.is_clean(session):
            return flush()
        session.listen_last("before_flush")
        session.listen_last("after_flush")
        try:
            return flush()
        except Exception as error:
            is_stale = isinstance(error, StaleDataError) or sqlstate(error) == SERIALIZATION_FAILURE
            if rows and rows.flushing and is_stale:
                self._run_again(list(rows.flushing))
            raise

    def before_flush(self, *_: object) -> None:
        if not self._share() and self._rows:
            self._run_again(self._rows.check_before_flush())

    def after_flush(self, *_: object) -> None:
        if self._rows:
            self._run_again(self._rows.check_after_flush())

    def _run_again(self, changed: list[RowArgument]) -> None:
        if not changed:
            return
        self._hot_rows.add(row.name for row in changed)
        what = f"{changed[0].model.mapper.class_.__name__} {', '.join(map(str, changed[0].key))}"
        for job in self.jobs:
            job.conflicts += 1
        if self.jobs[0].conflicts > MOST_FREE_RETRIES:
            self.verdict = TransactionError(
                f"{what} keeps changing under the handler, whose commit() or rollback() lets go of "
                "its lock. Call ctx.session.refresh() on it after those"
            )
        else:
            self.verdict = RowChanged(f"{what} was changed by somebody else")
        raise self.verdict

    def fail_with(self, error: TransactionError) -> None:
        """For a handler that waits on its own lock. Its next attempt starts without the lock."""
        self.verdict = error
        self._hot_rows.forget(self._turns)

    # Connections

    def after_begin(self, transaction: SessionTransaction, connection: Connection) -> None:
        if transaction.parent is not None:
            return
        if self.has_ended:  # a thread of the handler's was still connecting
            connection.close()
            refuse_use()
        is_borrowed = self.environment.sharing is None
        guard = Guard(self, connection, is_borrowed=is_borrowed)
        self.guards.append(guard)
        self.engine = connection.engine
        self.environment.activity.connected.add(self)
        if guard.is_autocommit:
            raise TransactionError(
                "ctx.session is in autocommit mode, so its writes cannot commit with the job. "
                "Give the queue an engine or a sessionmaker that uses transactions"
            )
        if tracking.is_pooled(guard.raw) and not is_borrowed:
            guard.name_backend()
        if guard.has_snapshot and not guard.is_read_only and self._is_queues(connection):
            self._claims.pin(connection)
        if self._rows:
            self._rows.lock(connection)  # again, after the handler's own commit or rollback

    def after_transaction_end(self, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._claims.unpin()
            self.environment.activity.connected.discard(self)
            while self.guards:
                self.guards.pop().remove()
        if self._rows and (transaction.parent is None or transaction.nested):
            self._rows.note_unlocked(by_savepoint=transaction.nested)

    def make_way_for_begin(self) -> None:
        """Loading the row arguments shouldn't keep the handler from calling `begin()`."""
        session = self.sync_session
        if self.commits:
            session.listen_last("before_commit")
        if self._rows and not self.guards and internals.is_clean(session):
            self._end_unused()

    def is_for_queue(self, bind_arguments: Mapping[str, Any] | None) -> bool:
        return bool(
            bind_arguments and bind_arguments.get("mapper") is self.environment.columns.mapper
        )

    def keep_queue_in_sight(self, connection: Connection) -> None:
        for guard in self.guards:
            if guard.connection is connection and not guard.is_lifted:
                guard.state.keep_queue_in_sight()

    def note_use(self) -> None:
        """Remember which task is in the middle of using the session, in case it is left behind."""
        if self.environment.is_async and getcurrent().parent is not None:
            self._branches[asyncio.current_task()] = getcurrent()

    def _is_queues(self, connection: Connection) -> bool:
        return connection.engine is engine_for(self.sync_session, self.environment.columns)

    # Committing

    def refuse_commit(self) -> NoReturn:
        raise commit_refusal(may_commit_session=self.commits)

    def refuse_early_commit(self) -> None:
        if not (self.is_completing or self.commits or self.sync_session.in_nested_transaction()):
            self.refuse_commit()

    def refuse_cancelled(self) -> None:
        self._claims.refuse_cancelled()

    def prepare_commit(self) -> None:
        if not (self.is_completing or self.commits):
            self.refuse_commit()
        self.sync_session.listen_last("before_commit")

    def complete(self) -> None:
        """Complete the jobs and commit. With nothing to commit, the worker completes them."""
        if self.verdict:
            raise self.verdict
        session = self._sync_session
        if session is None:
            self.has_ended = True
            return
        if self._left_behind():
            raise TransactionError(
                "The handler returned while another task was still using ctx.session. "
                "Await that task first, and use the session from one task at a time"
            )
        self.refuse_cancelled()
        self._done = [job for job in self.jobs if job.setback is None]
        if self._done and session.in_transaction():
            self._commit(session)
        if self._has_enqueued:
            self.environment.on_enqueue()
        self.close()

    def _commit(self, session: JobSession) -> None:
        self.is_completing = True
        observed = listeners.observed(session)
        self._may_share = observed.isdisjoint(listeners.FLUSH)
        if self.guards or not observed.isdisjoint(listeners.COMMIT):
            session.commit()
        elif internals.is_clean(session):
            return
        elif not self._share():
            session.commit()
        elif session.expire_on_commit:  # all that commit() has left to do
            session.expire_all()

    def before_commit(self) -> None:
        """Comes after the application's listeners, which see the session still unflushed."""
        session = self.sync_session
        if session.in_nested_transaction():
            return
        if self.verdict:
            raise self.verdict
        # The application's before_flush listeners go first, and then before_flush() tries.
        if "before_flush" not in listeners.observed(session) and self._share():
            return
        for _ in range(_MOST_FLUSHES):
            if internals.is_clean(session):
                break
            session.flush()
        if not (self._done and self._done[0].is_stored) and not self._share():
            self._prepare_own_commit()

    def _share(self) -> bool:
        """Have the committer write the session's changes. Only the completion's first flush can."""
        may_share, self._may_share = self._may_share, False
        environment = self.environment
        if not may_share or self.guards or environment.sharing is None:
            return False
        session, rows = self.sync_session, self._rows.rows if self._rows else ()
        has_enqueued = bool(buffer.entries(session))
        try:
            if not environment.sharing.commit(
                session, self._done, rows, is_async=environment.is_async
            ):
                return False
        except Exception as error:  # it is unknown whether the commit happened
            self.connect_error = error
            raise
        self._has_enqueued = has_enqueued
        return True

    def _prepare_own_commit(self) -> None:
        session = self.sync_session
        if not (self.is_completing or self.guards):
            return
        connection = connection_for(session, self.environment.columns)
        if self._rows and not self.is_completing:
            self._rows.note_commit()
        for guard in self.guards:
            guard.make_ready_to_commit()
        [guard] = (each for each in self.guards if each.connection is connection)
        if guard.is_read_only:  # so it holds no writes, and the worker completes the job
            self._done = []
        elif self.is_completing:
            self._claims.complete(connection, self._done, is_steered=not guard.is_borrowed)
        else:
            self._claims.hold(connection)
        self._has_enqueued |= has_announced(session)

    def after_commit(self) -> None:
        if not self.sync_session.in_nested_transaction():
            for job in self._done:
                job.is_stored = True

    # Ending

    def close(self) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        try:
            if self._sync_session is not None:
                self._sync_session.end()
        finally:
            for guard in list(self.guards):  # only if another thread kept the session from closing
                guard.state.is_spoiled = True
                guard.connection.close()
            self._claims.unpin()
            self.environment.activity.connected.discard(self)
            self._rows = None
            while self._turns:
                self.environment.activity.turns.pass_on(self._turns.pop())

    async def close_async(self) -> None:
        if self.guards or (self._branches and not self.has_ended):
            await asyncio.shield(self._close_after_branches(self._left_behind()))
        else:
            self.close()

    async def _close_after_branches(self, branches: list[asyncio.Task[Any]]) -> None:
        for task in branches:
            task.cancel()
        if branches:
            await asyncio.wait(branches, timeout=_BRANCHES_END_WITHIN)
        await greenlet_spawn(self.close)

    def _left_behind(self) -> list[asyncio.Task[Any]]:
        return [
            task for task, use in self._branches.items() if task and use and use is not getcurrent()
        ]


@event.listens_for(QueueMixin, "before_delete", propagate=True, raw=True, retval=True)
def _before_delete(_: Mapper[Any], connection: Connection, state: Any) -> None:
    session = object_session(state.object)
    if isinstance(session, JobSession):
        session.job_transaction._claims.note_deleting(connection, state)
