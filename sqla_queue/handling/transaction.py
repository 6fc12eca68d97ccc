"""One run's transaction, which commits only together with its job's completion.

It takes a connection only when the handler runs SQL. Until then, the worker's committer loads the
job's rows and writes its changes, together with those of other jobs.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import SessionTransaction
from sqlalchemy.orm.exc import StaleDataError
from sqlalchemy.util import greenlet_spawn

from sqla_queue.codec.references import Reference
from sqla_queue.connections import tracking
from sqla_queue.db.sessions import connection_for, engine_for, sync_session
from sqla_queue.db.sqlstate import SERIALIZATION_FAILURE, sqlstate
from sqla_queue.errors import TransactionError
from sqla_queue.handling import listeners
from sqla_queue.handling.branches import Branches
from sqla_queue.handling.claims import Claims
from sqla_queue.handling.environment import Environment
from sqla_queue.handling.failures import MOST_FREE_RETRIES, commit_refusal
from sqla_queue.handling.guard import Guard
from sqla_queue.handling.hot_rows import RowName
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.job_session import JobSession, refuse_use
from sqla_queue.handling.loading import Loader
from sqla_queue.handling.lost_updates import RowChanged
from sqla_queue.handling.row_arguments import RowArgument, RowArguments
from sqla_queue.handling.sharing import Commit
from sqla_queue.handling.timeout import Timeout
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs.notify import has_announced

_MOST_FLUSHES = 100


class JobTransaction:
    def __init__(
        self,
        environment: Environment,
        jobs: Sequence[ClaimedJob],
        timeout: Timeout,
        loader: Loader,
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
        self.deferred: Commit | None = None
        """The request that is left to make, if the run doesn't wait for its commit."""
        self.is_completing = self.has_ended = False
        self._loader = loader
        self._session: Any = None
        self._sync_session: JobSession | None = None
        self._rows: RowArguments | None = None
        self._turns: list[RowName] = []
        self.claims = Claims(environment.columns, jobs)
        self._branches = Branches()
        self._done: list[ClaimedJob] = []
        """The jobs that the commit under way completes."""
        self._can_share = self._may_share = self._has_enqueued = False
        self._request: Commit | None = None
        self._allow_use: Callable[[], None]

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
        self._rows = self._loader.load(self, calls, references)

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
            if self.is_completing:
                self.take_turns(self._rows.to_write())
            self._run_again(self._rows.check_before_flush())

    def take_turns(self, rows: list[RowArgument]) -> None:
        """Wait until no other job of this process has these rows, or waits for their locks.

        A job that holds a connection or a turn doesn't wait, as the job ahead may need just that.
        """
        for name in () if self.guards or self._turns else dict.fromkeys(row.name for row in rows):
            self.environment.activity.turns.take(name, is_async=self.environment.is_async)
            self._turns.append(name)

    def after_flush(self, *_: object) -> None:
        if self._rows:
            self._run_again(self._rows.check_after_flush())

    def _run_again(self, changed: list[RowArgument]) -> None:
        if not changed:
            return
        self._loader.hot_rows.add(row.name for row in changed)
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
        self._loader.hot_rows.forget(self._turns)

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
            self.claims.pin(connection)
        if self._rows:
            self._rows.lock(connection)  # again, after the handler's own commit or rollback

    def after_transaction_end(self, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self.claims.unpin()
            self.environment.activity.connected.discard(self)
            while self.guards:
                self.guards.pop().remove()
            if self._rows:
                self._rows.note_end()

    def after_soft_rollback(self, transaction: SessionTransaction) -> None:
        if self._rows and transaction.nested:
            self._rows.note_rollback(transaction)

    def release_connection(self) -> None:
        """End a transaction that has only read. Unlike a rollback, this expires nothing."""
        if transaction := self.sync_session.get_transaction():
            transaction.close()

    def make_way_for_begin(self) -> None:
        """Loading the row arguments shouldn't keep the handler from calling `begin()`."""
        session = self.sync_session
        if self.commits:
            session.listen_last("before_commit")
        if self._rows and not self.guards and internals.is_clean(session):
            self.release_connection()

    def is_for_queue(self, bind_arguments: Mapping[str, Any] | None) -> bool:
        return bool(
            bind_arguments and bind_arguments.get("mapper") is self.environment.columns.mapper
        )

    def keep_queue_in_sight(self, connection: Connection) -> None:
        for guard in self.guards:
            if guard.connection is connection and not guard.is_lifted:
                guard.state.keep_queue_in_sight()

    def note_use(self) -> None:
        if self.environment.is_async:
            self._branches.note_use()

    def _is_queues(self, connection: Connection) -> bool:
        return connection.engine is engine_for(self.sync_session, self.environment.columns)

    # Committing

    def refuse_commit(self) -> NoReturn:
        raise commit_refusal(may_commit_session=self.commits)

    def refuse_early_commit(self) -> None:
        if not (self.is_completing or self.commits or self.sync_session.in_nested_transaction()):
            self.refuse_commit()

    def prepare_commit(self) -> None:
        if not (self.is_completing or self.commits):
            self.refuse_commit()
        self.sync_session.listen_last("before_commit")

    def end(self, *, may_defer: bool) -> bool:
        """The handler has returned. Is it left to the caller to call `complete()`? No I/O.

        With nothing to commit, the worker completes the jobs. With `may_defer`, the run need not
        wait for a shared commit: its executor submits `deferred`, and calls `complete()` later.
        """
        if self.verdict:
            raise self.verdict
        if (session := self._sync_session) is None:
            return False
        if self._branches and self._branches.left_behind():
            raise TransactionError(
                "The handler returned while another task was still using ctx.session. "
                "Await that task first, and use the session from one task at a time"
            )
        self.claims.refuse_cancelled()
        self._done = [job for job in self.jobs if job.requeue is None]
        if not (self._done and session.in_transaction()):
            return False
        self.is_completing, self._may_share = True, False
        observed = listeners.observed(session)
        self._can_share = observed.isdisjoint(listeners.FLUSH)
        if self.guards or session.in_nested_transaction() or observed & listeners.COMMIT:
            return True
        if internals.is_clean(session):
            return False
        self._may_share = True
        request = self._request = self._shared_commit()
        if request and may_defer and not observed and not request.changes.needs_its_thread:
            self.timeout.stop()
            self.deferred, self._allow_use = request, session.refuse_use()
        return self.deferred is None

    def complete(self) -> None:
        """Complete the jobs and commit. It does no I/O if a deferred commit has done that."""
        session, request, self._request = self.sync_session, self._request, None
        if request and self.deferred:
            self.deferred = None
            self._allow_use()
            if not request.is_committed:
                request.changes.keep_defaults()
        elif request:
            self._ask(request)
        if not (request and self._take_answer(request)):
            session.commit()
        elif listeners.observed(session) or request.changes.commit_has_events:
            request.changes.mark_flushed(session)
            session.commit()
        else:  # nobody could tell this from commit(), which takes as long as a small handler
            request.changes.mark_flushed(session, leaves_updates=session.expire_on_commit)
            if session.expire_on_commit:
                session.expire_all()
        self.close()

    def before_commit(self) -> None:
        """Comes after the application's listeners, which see the session still unflushed."""
        session = self.sync_session
        if session.in_nested_transaction():
            return
        if self.verdict:
            raise self.verdict
        self._may_share = True  # not sooner, or a listener's own flush would commit the job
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
        """Have the committer write the session's changes, or return False with nothing done."""
        if (request := self._shared_commit()) is None:
            return False
        self._ask(request)
        if self._take_answer(request):
            request.changes.mark_flushed(self.sync_session)
        return request.is_committed

    def _shared_commit(self) -> Commit | None:
        """Only what the completion would flush first can be shared, so this gives one at most."""
        if not (self._may_share and self._can_share):
            return None
        self._can_share = False
        sharing, rows = self.environment.sharing, self._rows.rows if self._rows else ()
        if self.guards or sharing is None:
            return None
        return sharing.commit_of(self.sync_session, self._done, rows)

    def _ask(self, request: Commit) -> None:
        assert self.environment.sharing
        self.environment.sharing.ask(request, is_async=self.environment.is_async)

    def _take_answer(self, request: Commit) -> bool:
        if request.lost_reply:
            self.connect_error = ConnectionError("No answer came to the commit of the job")
            raise self.connect_error from request.lost_reply
        if request.is_committed:
            self.after_commit()
            self._has_enqueued = bool(request.changes.enqueued)
        return request.is_committed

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
            self.claims.complete(connection, self._done, is_steered=not guard.is_borrowed)
        else:
            self.claims.hold(connection)
        self._has_enqueued |= has_announced(session)

    def after_commit(self) -> None:
        if not self.sync_session.in_nested_transaction():
            for job in self._done:
                job.is_stored = True

    # Ending

    def close(self) -> None:
        if self.has_ended or self.deferred:
            return
        self.has_ended = True
        if self._has_enqueued:
            self.environment.on_enqueue()
        try:
            if self._sync_session is not None:
                self._sync_session.end()
        finally:
            for guard in list(self.guards):  # only if another thread kept the session from closing
                guard.state.is_spoiled = True
                guard.connection.close()
            self.claims.unpin()
            self.environment.activity.connected.discard(self)
            self._rows = None
            while self._turns:
                self.environment.activity.turns.pass_on(self._turns.pop())

    async def close_async(self) -> None:
        if self.guards or (self._branches and not self.has_ended):
            await asyncio.shield(self._close_after_branches())
        else:
            self.close()

    async def _close_after_branches(self) -> None:
        await self._branches.cancel()
        await greenlet_spawn(self.close)
