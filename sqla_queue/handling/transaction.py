"""A handler's transaction, which commits only together with its job's completion."""

from collections.abc import Sequence

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from sqla_queue.errors import LeaseLost, TransactionError
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.operations import outcomes
from sqla_queue.operations.announce import has_announced
from sqla_queue.operations.sessions import connection_for
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.sql import heartbeat
from sqla_queue.status import Status

_TRANSACTION = "sqla_queue.job_transaction"


class JobTransaction:
    def __init__(self, session: Session, c: QueueColumns, jobs: Sequence[ClaimedJob]) -> None:
        self._session = session
        self._columns = c
        self._jobs = jobs
        self.has_connected = False
        self.is_completing = False
        self.has_enqueued = False
        session.info[_TRANSACTION] = self

    def commit(self) -> None:
        """Complete the jobs and commit. If the handler began nothing, leave that to the worker."""
        session, c = self._session, self._columns
        done = [job for job in self._jobs if job.setback is None]
        if not session.in_transaction() or not done:
            return
        session.flush()
        self.is_completing = True
        statuses = outcomes.complete(
            connection_for(session, c), c, done, [job.result for job in done]
        )
        for job in done:
            if statuses.get(job.key) in (None, Status.CANCELLED):
                job.cancelled = True
        if any(job.cancelled for job in done):
            raise LeaseLost("The job was cancelled or lost its lease, so its writes are undone")
        self.has_enqueued = has_announced(session)
        session.commit()
        for job in done:
            job.is_stored = True

    def close(self) -> None:
        del self._session.info[_TRANSACTION]
        self._session.close()

    def began(self, connection: Connection) -> None:
        self.has_connected = True
        if getattr(connection.connection.dbapi_connection, "autocommit", False) is True:
            raise TransactionError(
                "ctx.session is in autocommit mode, so its writes cannot commit with the job. "
                "Give the queue an engine or a sessionmaker that uses transactions"
            )
        level = connection.get_execution_options().get("isolation_level")
        level = (level or connection.default_isolation_level or "").upper().replace("_", " ")
        c = self._columns
        has_snapshot = level in ("REPEATABLE READ", "SERIALIZABLE")
        if has_snapshot and connection.engine is self._session.get_bind(c.mapper).engine:
            # A heartbeat after the snapshot would fail the completion. The lock keeps the claim.
            lock = heartbeat.lock(c, skip_locked=False)
            connection.execute(lock, outcomes.claim_parameters(c, self._jobs))


@event.listens_for(Session, "after_begin")
def _after_begin(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if _TRANSACTION in session.info and transaction.parent is None:
        session.info[_TRANSACTION].began(connection)


@event.listens_for(Session, "before_commit")
def _refuse_early_commit(session: Session) -> None:
    ours: JobTransaction | None = session.info.get(_TRANSACTION)
    if ours and not ours.is_completing and not session.in_nested_transaction():
        raise TransactionError(
            "A handler cannot commit ctx.session: the worker commits it with the job's "
            "completion, which is what makes its writes happen exactly once. Use flush() or "
            "begin_nested(), or a session of your own for writes that must outlast a failure"
        )
