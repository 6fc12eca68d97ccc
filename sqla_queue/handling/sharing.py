"""Having a job's loads and its commit done together with those of other jobs.

A job shares only where nobody could tell. Otherwise it uses a transaction of its own.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Self

from sqlalchemy import Engine
from sqlalchemy.orm import Mapper, Session

from sqla_queue.db.sessions import as_write
from sqla_queue.db.transactions import has_snapshot
from sqla_queue.handling.changes import Changes, changes_of
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.listeners import has_listeners
from sqla_queue.handling.models import Model
from sqla_queue.handling.row_arguments import RowArgument
from sqla_queue.handling.shared_loads import Found, Wanted
from sqla_queue.handling.waiting import Waiter, wake
from sqla_queue.jobs.steps import Entry, Step
from sqla_queue.schema.columns import QueueColumns

_ENGINE_EVENTS = (
    *("engine_connect", "begin", "commit"),
    *("before_execute", "after_execute", "before_cursor_execute", "after_cursor_execute"),
)

_AVOIDED_FOR = 60.0
NO_CHANGES = Changes([], (), Context())

Then = Waiter | Callable[[], None]
"""Who waits for a request to be served or declined, or what to call then."""


@dataclass(slots=True, eq=False)
class Load:
    wanted: Sequence[Sequence[Wanted]]
    """The rows of each of several jobs."""
    found: list[Found] = field(default_factory=list)
    then: Then | None = None

    @property
    def models(self) -> set[Model]:
        return {model for rows in self.wanted for model, _ in rows}


@dataclass(slots=True, eq=False)
class Commit:
    jobs: list[ClaimedJob]
    changes: Changes
    step: Entry | None = None
    """The step that the changes commit with, if they complete no job."""
    is_committed: bool = False
    lost_reply: BaseException | None = None
    """The error that came in place of the answer to COMMIT, which may or may not have happened."""
    then: Then | None = None

    @classmethod
    def of_step(cls, job: ClaimedJob, step: Step) -> Self:
        return cls([], NO_CHANGES, (job, step))

    @property
    def models(self) -> set[Model]:
        return {write.model for write in self.changes.writes}


@dataclass(slots=True, eq=False)
class Read:
    """A request for a job's own columns."""

    job: ClaimedJob
    is_served: bool = False
    error: Exception | None = None
    then: Then | None = None

    @property
    def models(self) -> set[Model]:
        return set()


Request = Load | Commit | Read


class Sharing:
    """Where jobs leave their requests for the worker's committer. Any thread may use it."""

    def __init__(self, c: QueueColumns, engine: Engine, on_request: Callable[[], None]) -> None:
        self._columns = c
        self._engine = engine
        self._on_request = on_request
        self._requests: list[Request] = []
        self._is_closed = self._is_possible = False
        self._avoided: dict[tuple[type[Request], Mapper[Any]], float] = {}
        self._lock = threading.Lock()

    def look_at_engine(self) -> None:
        """Its listeners may set up each transaction or statement for a tenant, or trace it."""
        engine = self._engine
        # The level is unknown until the engine's first connection.
        level = getattr(engine.dialect, "default_isolation_level", None)
        self._is_possible = not (
            level is None
            or has_snapshot(engine.get_execution_options().get("isolation_level") or level)
            or engine.echo
            or has_listeners(engine.dispatch, _ENGINE_EVENTS)
            or has_listeners(engine.pool.dispatch, ["checkout"])
        )

    def avoid(self, requests: Sequence[Request]) -> None:
        """For a while, leave such requests about these models to the jobs' own transactions."""
        for request in requests:
            for model in request.models:
                self._avoided[type(request), model.mapper] = time.monotonic() + _AVOIDED_FOR

    def suits(self, session: Session, mapper: Mapper[Any], kind: type[Request]) -> bool:
        """Can the committer serve such a request, and reach the model just as the session would?"""
        if not self._is_possible:
            self.look_at_engine()
        return (
            self._is_possible
            and not (self._avoided and time.monotonic() < self._avoided.get((kind, mapper), 0))
            and not (session.twophase or session.connection_callable)
            and not getattr(session, "execution_options", None)
            and session.get_bind(**as_write(mapper)) is self._engine
        )

    def load(self, wanted: Sequence[Wanted], *, is_async: bool) -> Found:
        self.ask(request := Load([wanted]), is_async=is_async)
        return request.found[0] if request.found else {}

    def commit_of(
        self, session: Session, jobs: list[ClaimedJob], rows: Sequence[RowArgument]
    ) -> Commit | None:
        """A request to write the session's changes and complete the jobs, if that can be shared."""
        if not self.suits(session, self._columns.mapper, Commit):
            return None
        try:
            changes = changes_of(session, self._columns, rows, self._engine.dialect)
        except Exception:  # if it is an error of the application's, the flush raises it again
            return None
        mappers = {write.model.mapper for write in changes.writes}
        is_suited = all(self.suits(session, mapper, Commit) for mapper in mappers)
        return Commit(jobs, changes) if is_suited else None

    def ask(self, request: Request, *, is_async: bool) -> None:
        """Wait until the request is served or declined."""
        self.submit(request, waiter := Waiter(is_async=is_async))
        waiter.wait()

    def submit(self, request: Request, then: Then) -> None:
        request.then = then
        with self._lock:
            if not self._is_closed:
                self._requests.append(request)
                self._on_request()
                return
        answer([request])

    def take(self, *, is_last: bool = False) -> list[Request]:
        with self._lock:
            requests, self._requests, self._is_closed = self._requests, [], is_last
        return requests


def answer(requests: Sequence[Request]) -> None:
    waiters = []
    for request in requests:
        then, request.then = request.then, None
        if isinstance(then, Waiter):
            waiters.append(then)
        elif then:
            then()
    wake(waiters)
