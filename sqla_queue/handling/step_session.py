"""What steps do with `ctx.session`: commit it with a step's row, undo it, and keep it current.

As with a completion, the worker's committer writes a step together with those of other jobs unless
the step has run SQL of its own. A step's commit expires nothing, since an async handler could not
then read its rows, and a `def` handler would hold a connection for having read them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sqlalchemy import event
from sqlalchemy.orm import ORMExecuteState

from sqla_queue.codec.references import Reference, load_one
from sqla_queue.db.sqlstate import sqlstate
from sqla_queue.handling import listeners
from sqla_queue.handling.row_arguments import RowArguments
from sqla_queue.handling.sharing import Commit
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs import buffer
from sqla_queue.jobs.steps import Step
from sqla_queue.schema.columns import JobColumns

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction

_LARGEST_SHARED = 64 * 1024
"""A larger result would hold up the jobs that share its commit."""


class StepSession:
    def __init__(self, transaction: "JobTransaction", c: JobColumns) -> None:
        self._transaction = transaction
        self._columns = c
        self._refreshes = False

    def uncommitted(self) -> str | None:
        """What the handler has written since the last commit, in words, if anything."""
        session = self._transaction.sync_session
        if any(guard.holds_writes() for guard in self._transaction.guards):
            return "wrote through ctx.session"
        if internals.is_clean(session):
            return None
        changed = filter(session.is_modified, session.dirty)
        for verb, instances in (("added", session.new), ("deleted", session.deleted)):
            for instance in instances:
                return f"{verb} a row of {type(instance).__name__}"
        for instance in changed:
            return f"changed a row of {type(instance).__name__}"
        return "enqueued or published" if buffer.entries(session) else None

    def has_settings(self) -> bool:
        """Would a commit end settings that no listener makes again, such as a tenant's?"""
        has_any = any(guard.state.has_settings for guard in self._transaction.guards)
        return has_any and "after_begin" not in listeners.observed(self._transaction.sync_session)

    def commit(self, step: Step) -> None:
        """Commit the session's writes with the step's row, if the job's claim still holds."""
        transaction = self._transaction
        if not self._commit_shared(step):
            self._commit_alone(step)
        transaction.pass_on_turns()
        if transaction.is_open and not self._refreshes:
            self._refresh_what_is_locked_later()
        if transaction.completion.has_enqueued:
            transaction.completion.has_enqueued = False
            transaction.environment.on_enqueue()

    def give_ids(self, result: object) -> None:
        """A step's result may hold the handles of jobs, which have no ids until a flush."""
        transaction = self._transaction
        if (
            transaction.is_open
            and buffer.entries(transaction.sync_session)
            and type(result) not in (int, str, bool)
        ):
            transaction.sync_session.flush()

    def undo(self) -> None:
        transaction = self._transaction
        if transaction.is_open and (
            transaction.guards or not transaction.sync_session.is_active or self.uncommitted()
        ):
            transaction.sync_session.rollback()

    def load(self, reference: Reference, stored: Any) -> object:
        """The rows in a step's result, which are then guarded as the handler's arguments are."""
        transaction, call = self._transaction, {"result": stored}
        rows = RowArguments(transaction.sync_session, [call], {"result": reference})
        for row in rows.rows:
            row.wants_lock |= transaction.is_hot(row)
        with self.reading():
            rows.lock()
            rows.load_rest()
            rows.hand_over()
            transaction.rows = transaction.rows or RowArguments(transaction.sync_session, [], {})
            transaction.rows.add(rows)
        return call["result"]

    def lock_again(self) -> None:
        """A commit has let go of the rows that the handler wants locked."""
        if self._transaction.rows and any(row.wants_lock for row in self._transaction.rows.rows):
            with self._transaction.ending_on_error():
                self.reload()

    def reload(self) -> None:
        """Load the handler's rows afresh, as a run that started now would have them."""
        transaction = self._transaction
        if not (transaction.rows and (rows := transaction.rows.in_session())):
            return
        with transaction.timeout.paused(), self.reading():
            transaction.take_turns([row for row in rows if row.wants_lock])
            for row in rows:  # the transaction takes their locks as it begins
                load_one(transaction.sync_session, row.model.mapper, row.key)
                row.is_locked = row.wants_lock

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Give back the connection that the block takes, unless it holds the locks of rows."""
        transaction = self._transaction
        had_connection = bool(transaction.guards)
        yield
        for guard in transaction.guards:
            guard.may_hide_writes = False
        wants_locks = transaction.rows and any(row.wants_lock for row in transaction.rows.rows)
        if not (had_connection or wants_locks) and internals.is_clean(transaction.sync_session):
            transaction.release_connection()

    def _refresh_what_is_locked_later(self) -> None:
        """A commit has ended the locks on objects that it hasn't expired, so they may go stale.

        The handler's own rows need no such care, as they are checked when they are written.
        """
        transaction, session = self._transaction, self._transaction.sync_session
        if len(session.identity_map) > (len(transaction.rows.rows) if transaction.rows else 0):
            event.listen(session, "do_orm_execute", _refresh_if_locking)
            self._refreshes = True

    def _shared(self, step: Step) -> Commit | None:
        transaction, sharing = self._transaction, self._transaction.environment.sharing
        if sharing is None or transaction.guards or len(step.result or "") > _LARGEST_SHARED:
            return None
        if not transaction.is_open or internals.is_clean(transaction.sync_session):
            return Commit.of_step(transaction.jobs[0], step)
        session = transaction.sync_session
        if not listeners.observed(session).isdisjoint(listeners.FLUSH | listeners.COMMIT):
            return None
        if request := transaction.shared_commit([]):
            request.step = transaction.jobs[0], step
        return request

    def _commit_shared(self, step: Step) -> bool:
        if (request := self._shared(step)) is None:
            return False
        transaction = self._transaction
        with transaction.ending_on_error():
            transaction.ask(request)
            transaction.require_answer(request)
        changes = request.changes
        if not (changes.writes or changes.enqueued):
            return request.is_committed
        if not request.is_committed:
            changes.keep_defaults()
            return False
        changes.mark_flushed(transaction.sync_session)
        if transaction.rows:
            transaction.rows.note_written((write.state, write.values) for write in changes.writes)
        transaction.completion.has_enqueued |= bool(changes.enqueued)
        internals.mark_committed(transaction.sync_session)
        return True

    def _commit_alone(self, step: Step) -> None:
        transaction, session = self._transaction, self._transaction.sync_session
        expires, session.expire_on_commit = session.expire_on_commit, False
        transaction.completion.step = step
        try:
            session.commit()
        except BaseException as error:
            # Unless the step's own writes were refused, it may have committed or lost its claim.
            is_violation = (sqlstate(error) or "").startswith("23")
            is_its_own = transaction.completion.step is step or is_violation
            if not (is_its_own and isinstance(error, Exception)):
                transaction.verdict = transaction.verdict or error
            raise
        finally:
            transaction.completion.step, session.expire_on_commit = None, expires


def _refresh_if_locking(query: ORMExecuteState) -> None:
    """Without this, SQLAlchemy would lock the row and keep the values that it had loaded before."""
    if not (query.is_select and internals.locks_rows(query.statement)) or query.is_column_load:
        return
    session = query.session
    if session.autoflush and query.execution_options.get("autoflush", True):
        session.flush()
    # Changes that are not flushed would be overwritten.
    if not session.dirty and "populate_existing" not in query.execution_options:
        query.update_execution_options(populate_existing=True)
