"""The transactions of maintenance, which are each short and may be put off."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.service_connection import ServiceConnection, run_blocking
from sqla_queue.db import catalog
from sqla_queue.db.locks import lock, try_lock
from sqla_queue.db.settings import configure
from sqla_queue.db.sqlstate import QUERY_CANCELED, is_about_locks, is_node_away, sqlstate
from sqla_queue.maintenance import bloat, gone_jobs
from sqla_queue.maintenance.expired_rows import Expiry
from sqla_queue.maintenance.missed_signals import Sweep
from sqla_queue.schema.columns import QueueColumns

DEFAULT_STATEMENT_TIMEOUT = 1.0
PURPOSE = "maintenance"
_LONG_TIMEOUT = 3600.0
# These SQLSTATE classes blame the statement itself, and not the connection or the server.
_REFUSALS = ("0A", "22", "23", "2B", "42", "55", "P0")


@dataclass
class Report:
    done: list[str] = field(default_factory=list)
    put_off: list[str] = field(default_factory=list)
    """Steps that were skipped for now, and that a later round will probably manage."""
    refused: list[str] = field(default_factory=list)
    """Steps that need a role with more rights, or a person to look into them."""


class _Busy(Exception):
    """Another process is maintaining this queue."""


class Maintainer:
    """Runs the maintenance of one queue, and keeps a report of it.

    `statement_timeout` is the longest that one statement may keep writers of history waiting.
    `on_request` is for maintenance that a person asked for. It then waits for other processes to
    finish theirs, and repairs bloat even if that was tried within the last hour.
    """

    def __init__(
        self,
        engine: Engine,
        database: ServiceConnection,
        c: QueueColumns,
        statement_timeout: float = DEFAULT_STATEMENT_TIMEOUT,
        *,
        on_request: bool = False,
    ) -> None:
        self.on_request = on_request
        self.database = database
        self.columns = c
        self.statement_timeout = statement_timeout
        self.report = Report()
        self.job_columns = c.as_jobs
        """`None` for a row queue, which has no history and no signals to maintain."""
        self.sweep = Sweep(self.job_columns) if self.job_columns else None
        self.gone_jobs = gone_jobs.Search(self.job_columns) if self.job_columns else None
        self.expiry = Expiry()
        self.is_stopping = False
        self._engine = engine
        self._long_run: tuple[ServiceConnection, str] | None = None

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Turn the block's failure into a line of the report, unless the connection failed."""
        report = self.report
        done = len(report.done)
        try:
            yield
        except _Busy:
            report.put_off.append(f"Did not {what}: another process is maintaining the queue")
        except DBAPIError as error:
            del report.done[done:]
            cause = str(error.orig).partition("\n")[0]
            if is_about_locks(error):
                report.put_off.append(f"Did not {what}: another transaction is in the way")
            elif is_node_away(error):  # Citus changes a table's definition on all its nodes
                report.put_off.append(f"Did not {what}: a node cannot be reached ({cause})")
            elif sqlstate(error) == QUERY_CANCELED:
                report.put_off.append(f"Did not {what}: it ran out of time")
            elif (sqlstate(error) or "").startswith(_REFUSALS):
                report.refused.append(f"Cannot {what}: {cause}")
            else:
                raise

    @contextmanager
    def alone(self) -> Iterator[Connection]:
        """Open a transaction that holds the queue's maintenance lock. Use it inside `attempt()`."""
        with self.database.transaction() as connection:
            if self.on_request:
                configure(connection, {"lock_timeout": "2s"}, local=True)
                lock(connection, self.columns, PURPOSE)
            elif not try_lock(connection, self.columns, PURPOSE):
                raise _Busy
            catalog.limit_waits(connection, self.statement_timeout)
            yield connection

    def may_change(self, table: catalog.Relation, what: str, *, creates: bool = False) -> bool:
        if not table.is_ours:
            reason = f"only {table.owner}, who owns {table.name}, may"
        elif creates and not table.may_create_beside:
            reason = f"this role lacks CREATE on schema {table.schema}"
        else:
            return True
        self.report.refused.append(f"Cannot {what}: {reason}")
        return False

    def run_long(self, statement: str) -> None:
        """Run a slow statement outside any transaction, on a new connection with a long timeout."""
        database = ServiceConnection(self._engine, PURPOSE, timeout=_LONG_TIMEOUT)
        self._long_run = database, statement
        try:
            with closing(database), database.bare() as connection:
                catalog.run(connection, statement)
        finally:
            self._long_run = None

    def cancel(self) -> None:
        """From any thread: have the server end the long statement, if one is running."""
        if long_run := self._long_run:
            cancel = partial(self._cancel, long_run[1])
            run_blocking(cancel, with_async_driver=self._engine.dialect.is_async)

    def interrupt(self) -> None:
        """From any thread: stop waiting for the server."""
        self.database.interrupt()
        if long_run := self._long_run:
            long_run[0].interrupt()

    def _cancel(self, statement: str) -> None:
        database = ServiceConnection(self._engine, PURPOSE)
        with suppress(DBAPIError, OSError), closing(database), database.statement() as connection:
            bloat.cancel(connection, statement)
