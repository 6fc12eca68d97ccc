"""Committing a handler's work together with its job's completion.

If the handler only changed objects, the worker's committer writes them with those of other jobs.
Otherwise, or if the committer declines, the session flushes and commits by itself.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import TransactionError
from sqla_queue.handling import listeners
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.sharing import Commit
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs.notify import has_announced
from sqla_queue.jobs.steps import Step

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction

_MOST_FLUSHES = 100


class Completion:
    step: Step | None = None
    """The step that the commit under way has yet to write, in place of the completion."""

    def __init__(self, transaction: "JobTransaction") -> None:
        # Weak, so that both are freed without the cycle collector.
        self._transaction: JobTransaction = weakref.proxy(transaction)
        self.deferred: Commit | None = None
        """The request that is left to make, if the run doesn't wait for its commit."""
        self.has_begun = self.has_enqueued = False
        self._done: list[ClaimedJob] = []
        """The jobs that the commit under way completes."""
        self._can_share = self._may_share = False
        self._request: Commit | None = None
        self._allow_use: Callable[[], None]

    def begin(self, *, may_defer: bool) -> bool:
        """The handler has returned. Is it left to the caller to call `complete()`? No I/O.

        With nothing to commit, the worker completes the jobs. With `may_defer`, the run need not
        wait for a shared commit: its executor submits `deferred`, and calls `complete()` later.
        """
        transaction = self._transaction
        if transaction.verdict:
            raise transaction.verdict
        if transaction.steps is not None:
            transaction.steps.turns.refuse_unfinished()
        if not transaction.is_open:
            return False
        session = transaction.sync_session
        if transaction.branches and transaction.branches.left_behind():
            raise TransactionError(
                "The handler returned while another task was still using ctx.session. "
                "Await that task first, and use the session from one task at a time"
            )
        transaction.claims.refuse_cancelled()
        self._done = [job for job in transaction.jobs if job.requeue is None]
        if not (self._done and session.in_transaction()):
            return False
        self.has_begun, self._may_share = True, False
        observed = listeners.observed(session)
        self._can_share = observed.isdisjoint(listeners.FLUSH)
        if transaction.guards or session.in_nested_transaction() or observed & listeners.COMMIT:
            return True
        if internals.is_clean(session):
            return False
        self._may_share = True
        request = self._request = self._shared_commit()
        if request and may_defer and not observed and not request.changes.needs_its_thread:
            transaction.timeout.stop()
            self.deferred, self._allow_use = request, session.refuse_use()
        return self.deferred is None

    def complete(self) -> None:
        """Complete the jobs and commit. It does no I/O if a deferred commit has done that."""
        session, request, self._request = self._transaction.sync_session, self._request, None
        if request and self.deferred:
            self.deferred = None
            self._allow_use()
            if not request.is_committed:
                request.changes.keep_defaults()
        elif request:
            self._transaction.ask(request)
        if not (request and self._take_answer(request)):
            session.commit()
        elif listeners.observed(session) or request.changes.commit_has_events:
            request.changes.mark_flushed(session)
            session.commit()
        else:  # nobody could tell this from commit(), which takes as long as a small handler
            request.changes.mark_flushed(session, leaves_updates=session.expire_on_commit)
            if session.expire_on_commit:
                session.expire_all()
        self._transaction.close()

    def before_commit(self) -> None:
        """Comes after the application's listeners, which see the session still unflushed."""
        session = self._transaction.sync_session
        if session.in_nested_transaction():
            return
        if self._transaction.verdict:
            raise self._transaction.verdict
        self._may_share = True  # not sooner, or a listener's own flush would commit the job
        # The application's before_flush listeners go first, and then before_flush() tries.
        if "before_flush" not in listeners.observed(session) and self.share():
            return
        for _ in range(_MOST_FLUSHES):
            if internals.is_clean(session):
                break
            session.flush()
        if not (self._done and self._done[0].is_stored) and not self.share():
            self._prepare_own_commit()

    def share(self) -> bool:
        """Have the committer write the session's changes, or return False with nothing done."""
        if (request := self._shared_commit()) is None:
            return False
        self._transaction.ask(request)
        if self._take_answer(request):
            request.changes.mark_flushed(self._transaction.sync_session)
        return request.is_committed

    def _shared_commit(self) -> Commit | None:
        """Only the completion's first flush can be shared, so a run gets one request at most."""
        if not (self._may_share and self._can_share):
            return None
        self._can_share = False
        return self._transaction.shared_commit(self._done)

    def _take_answer(self, request: Commit) -> bool:
        self._transaction.require_answer(request)
        if request.is_committed:
            self.after_commit()
            self.has_enqueued = bool(request.changes.enqueued)
        return request.is_committed

    def _prepare_own_commit(self) -> None:
        transaction = self._transaction
        session = transaction.sync_session
        if not (self.has_begun or transaction.guards or self.step):
            return
        connection = connection_for(session, transaction.environment.columns)
        if transaction.rows and not self.has_begun:
            transaction.rows.note_commit()
        for guard in transaction.guards:
            guard.make_ready_to_commit()
        [guard] = (each for each in transaction.guards if each.connection is connection)
        if step := self.step:
            self.step = None
            transaction.claims.write_step(connection, step)
        elif guard.is_read_only:  # so it holds no writes, and the worker completes the job
            self._done = []
        elif self.has_begun:
            transaction.claims.complete(connection, self._done, is_steered=not guard.is_borrowed)
        else:
            transaction.claims.hold(connection)
        self.has_enqueued |= has_announced(session)

    def after_commit(self) -> None:
        if not self._transaction.sync_session.in_nested_transaction():
            for job in self._done:
                job.is_stored = True
