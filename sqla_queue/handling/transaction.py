"""One run's transaction, which commits only together with its job's completion.

It takes a connection only when the handler runs SQL. Until then, the worker's committer loads the
job's rows and writes its changes, together with those of other jobs.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import SessionTransaction
from sqlalchemy.orm.exc import StaleDataError
from sqlalchemy.util import greenlet_spawn

from sqla_queue.codec.references import Reference
from sqla_queue.connections import tracking
from sqla_queue.db.sessions import engine_for, sync_session
from sqla_queue.db.sqlstate import SERIALIZATION_FAILURE, sqlstate
from sqla_queue.errors import TransactionError
from sqla_queue.handling.branches import Branches
from sqla_queue.handling.claims import Claims
from sqla_queue.handling.completion import Completion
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
from sqla_queue.handling.waiting import cancel_and_wait
from sqla_queue.internals import sessions as internals
from sqla_queue.queries.records import JobRecord

if TYPE_CHECKING:
    from sqla_queue.handling.handler import Handler
    from sqla_queue.handling.steps import Steps


class JobTransaction:
    steps: "Steps | None" = None
    """Made when the handler first uses one."""
    task: "asyncio.Task[Any] | None" = None
    """The asyncio task in which an async handler runs."""
    fatal_error: BaseException | None = None
    """An error that every attempt would meet again, so that it makes the job dead."""

    def __init__(
        self,
        environment: Environment,
        jobs: Sequence[ClaimedJob],
        timeout: Timeout,
        loader: Loader,
        *,
        commits: bool,
        handler: "Handler",
    ) -> None:
        self.environment = environment
        self.jobs = jobs
        self.timeout = timeout
        self.commits = commits
        self.handler = handler
        self.retry_on = handler.retry_on
        self.guards: list[Guard] = []
        """One for each connection that the session holds."""
        self.engine: Engine | None = None
        """The engine of the session's latest connection."""
        self.checkouts: list[Any] = []
        """Weak references to the connections that the job has taken from any pool."""
        self.verdict: BaseException | None = None
        """What the run has to end with, even if the handler catches it."""
        self.connect_error: BaseException | None = None
        self.has_ended = False
        self.dead_job: JobRecord | None = None
        """In a dead hook, the job that died."""
        self._loader = loader
        self._session: Any = None
        self._sync_session: JobSession | None = None
        self.rows: RowArguments | None = None
        self._turns: list[RowName] = []
        self.claims = Claims(environment.columns, jobs)
        self.branches = Branches()
        self.completion = Completion(self)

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

    def refuse(self, error: BaseException) -> NoReturn:
        """Make the job dead, whatever the handler catches. Another attempt would end the same."""
        self.verdict = self.fatal_error = error
        raise error from None

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """For errors that a later run would not meet, so that the handler must not act on them."""
        try:
            yield
        except BaseException as error:
            self.verdict = self.verdict or error
            raise

    # Row arguments

    def is_hot(self, row: RowArgument) -> bool:
        return row.name in self._loader.hot_rows

    def load(self, calls: Sequence[dict[str, Any]], references: Mapping[str, Reference]) -> None:
        """Replace the keys in these keyword arguments with instances."""
        self.rows = self._loader.load(self, calls, references)

    def flush(self, flush: Callable[[], None]) -> None:
        session, rows = self.sync_session, self.rows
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
        if not self.completion.share() and self.rows:
            if self.completion.has_begun:
                self.take_turns(self.rows.to_write())
            self._run_again(self.rows.check_before_flush())

    def take_turns(self, rows: list[RowArgument]) -> None:
        """Wait until no other job of this process has these rows, or waits for their locks.

        A job that holds a connection or a turn doesn't wait, as the job ahead may need just that.
        """
        for name in () if self.guards or self._turns else dict.fromkeys(row.name for row in rows):
            self.environment.connection_use.turns.take(name, is_async=self.environment.is_async)
            self._turns.append(name)

    def pass_on_turns(self) -> None:
        while self._turns:
            self.environment.connection_use.turns.pass_on(self._turns.pop())

    def after_flush(self, *_: object) -> None:
        if self.rows:
            self._run_again(self.rows.check_after_flush())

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
        self.environment.connection_use.connected.add(self)
        if guard.is_autocommit:
            raise TransactionError(
                "ctx.session is in autocommit mode, so its writes cannot commit with the job. "
                "Give the queue an engine or a sessionmaker that uses transactions"
            )
        if tracking.is_pooled(guard.raw) and not is_borrowed:
            guard.name_backend()
        if guard.has_snapshot and not guard.is_read_only and self._is_queues(connection):
            self.claims.pin(connection, is_async=self.environment.is_async)
        if self.rows:
            self.rows.lock(connection)  # again, after the handler's own commit or rollback

    def after_transaction_end(self, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self.claims.unpin()
            self.environment.connection_use.connected.discard(self)
            while self.guards:
                self.guards.pop().remove()
            if self.rows:
                self.rows.note_end()

    def after_soft_rollback(self, transaction: SessionTransaction) -> None:
        if self.rows and transaction.nested:
            self.rows.note_rollback(transaction)

    def release_connection(self) -> None:
        """End a transaction that has only read. Unlike a rollback, this expires nothing."""
        if transaction := self.sync_session.get_transaction():
            transaction.close()

    def make_way_for_begin(self) -> None:
        """Loading the row arguments shouldn't keep the handler from calling `begin()`."""
        session = self.sync_session
        if self.commits:
            session.listen_last("before_commit")
        if self.rows and not self.guards and internals.is_clean(session):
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
            self.branches.note_use()

    def _is_queues(self, connection: Connection) -> bool:
        return connection.engine is engine_for(self.sync_session, self.environment.columns)

    # Sharing the committer's transaction

    def shared_commit(self, done: list[ClaimedJob]) -> Commit | None:
        """A request to write the session's changes and complete these jobs, if it can be shared."""
        if self.guards or (sharing := self.environment.sharing) is None:
            return None
        return sharing.commit_of(self.sync_session, done, self.rows.guarded() if self.rows else ())

    def ask(self, request: Commit) -> None:
        assert self.environment.sharing
        self.environment.sharing.ask(request, is_async=self.environment.is_async)

    def require_answer(self, request: Commit) -> None:
        """Without an answer, only the job's next run can tell whether the commit happened."""
        if request.lost_reply:
            self.connect_error = ConnectionError("No answer came to the commit")
            raise self.connect_error from request.lost_reply

    # Committing

    @property
    def _may_commit(self) -> bool:
        return self.completion.has_begun or self.commits or self.completion.step is not None

    def refuse_commit(self) -> NoReturn:
        raise commit_refusal(may_commit_session=self.commits)

    def refuse_early_commit(self) -> None:
        if not (self._may_commit or self.sync_session.in_nested_transaction()):
            self.refuse_commit()

    def prepare_commit(self) -> None:
        if not self._may_commit:
            self.refuse_commit()
        self.sync_session.listen_last("before_commit")

    def before_commit(self) -> None:
        self.completion.before_commit()

    def after_commit(self) -> None:
        self.completion.after_commit()

    # Ending

    def close(self) -> None:
        if self.has_ended or self.completion.deferred:
            return
        self.has_ended = True
        if self.completion.has_enqueued:
            self.environment.on_enqueue()
        try:
            if self._sync_session is not None:
                self._sync_session.end()
        finally:
            for guard in list(self.guards):  # only if another thread kept the session from closing
                guard.state.is_spoiled = True
                guard.connection.close()
            self.claims.unpin()
            self.environment.connection_use.connected.discard(self)
            self.rows = self.task = None
            self.pass_on_turns()

    async def close_async(self) -> None:
        if self.steps is not None:
            await self.steps.turns.close()
        if self.guards or (self.branches and not self.has_ended):
            await asyncio.shield(self._close_after_branches())
        else:
            self.close()

    async def _close_after_branches(self) -> None:
        await cancel_and_wait(self.branches.left_behind())
        await greenlet_spawn(self.close)
