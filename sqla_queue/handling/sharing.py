"""Having a job's loads and its commit done together with those of other jobs.

A job shares only where nobody could tell. Otherwise it uses a transaction of its own.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import Mapper, Session

from sqla_queue.handling import shared_loads
from sqla_queue.handling.changes import Changes, changes_of
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.listeners import has_listeners
from sqla_queue.handling.row_arguments import RowArgument
from sqla_queue.handling.shared_loads import Values
from sqla_queue.handling.waiting import Waiter
from sqla_queue.operations.sessions import as_write
from sqla_queue.operations.transactions import has_snapshot
from sqla_queue.schema.columns import QueueColumns

_ENGINE_EVENTS = (
    *("engine_connect", "begin", "commit"),
    *("before_execute", "after_execute", "before_cursor_execute", "after_cursor_execute"),
)


@dataclass(slots=True, eq=False)
class Load:
    waiter: Waiter
    rows: Sequence[RowArgument]
    values: Values = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Commit:
    waiter: Waiter
    jobs: list[ClaimedJob]
    changes: Changes
    is_committed: bool = False
    lost_reply: BaseException | None = None
    """The error that came in place of the answer to COMMIT, which may or may not have happened."""


class Sharing:
    """Where jobs leave their requests for the worker's committer. Any thread may use it."""

    def __init__(self, c: QueueColumns, engine: Engine, on_request: Callable[[], None]) -> None:
        self._columns = c
        self.engine = engine
        self.is_observed = is_observed(engine)
        self._on_request = on_request
        self._requests: list[Load | Commit] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def load(self, session: Session, rows: Sequence[RowArgument], *, is_async: bool) -> None:
        """Give instances to those of the rows that can be loaded this way, and that are found."""
        models = {row.model for row in rows}
        models = {
            m for m in models if shared_loads.can_share(m) and self._reaches(session, m.mapper)
        }
        if models and self._suits(session):
            request = Load(Waiter(is_async=is_async), [row for row in rows if row.model in models])
            self._ask(request)
            for row in request.rows:
                if row in request.values:
                    shared_loads.build(session, row, request.values[row])

    def commit(
        self,
        session: Session,
        jobs: list[ClaimedJob],
        rows: Sequence[RowArgument],
        *,
        is_async: bool,
    ) -> bool:
        """Write the session's changes and complete the jobs, or return False with nothing done."""
        if not self._suits(session):
            return False
        try:
            changes = changes_of(session, self._columns, rows, self.engine.dialect)
        except Exception:  # if it is an error of the application's, the flush raises it again
            return False
        mappers = {self._columns.mapper, *(write.model.mapper for write in changes.writes)}
        if not all(self._reaches(session, mapper) for mapper in mappers):
            return False
        self._ask(request := Commit(Waiter(is_async=is_async), jobs, changes))
        if request.lost_reply:
            raise ConnectionError("No answer came to the commit of the job") from request.lost_reply
        if request.is_committed:
            for job in jobs:
                job.is_stored = True
            changes.mark_flushed(session)
        return request.is_committed

    def _reaches(self, session: Session, mapper: Mapper[Any]) -> bool:
        return session.get_bind(**as_write(mapper)) is self.engine

    def _suits(self, session: Session) -> bool:
        """Can the session do without a transaction of its own?"""
        # The level is unknown until the engine's first connection.
        level = getattr(self.engine.dialect, "default_isolation_level", None)
        return not (
            self.is_observed
            or level is None
            or has_snapshot(self.engine.get_execution_options().get("isolation_level") or level)
            or session.twophase
            or session.connection_callable
            or getattr(session, "execution_options", None)
        )

    def _ask(self, request: Load | Commit) -> None:
        """Wait until the request is served or declined."""
        with self._lock:
            if self._is_closed:
                return
            self._requests.append(request)
        self._on_request()
        request.waiter.wait()

    def take(self, *, is_last: bool = False) -> list[Load | Commit]:
        with self._lock:
            requests, self._requests, self._is_closed = self._requests, [], is_last
        return requests

    def __len__(self) -> int:
        return len(self._requests)


def is_observed(engine: Engine) -> bool:
    """Such listeners may set up each transaction or statement for its tenant, or trace it."""
    return (
        bool(engine.echo)
        or has_listeners(engine.dispatch, _ENGINE_EVENTS)
        or has_listeners(engine.pool.dispatch, ["checkout"])
    )
