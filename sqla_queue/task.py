"""A task, as those who enqueue it see it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from sqla_queue.codec.arguments import ArgumentCodec, Snapshot
from sqla_queue.hooks import EnqueueHook, headers_for
from sqla_queue.operations import buffer, bulk
from sqla_queue.operations.enqueue import NewJob, insert
from sqla_queue.operations.handles import JobBatch, JobHandle
from sqla_queue.operations.templates import JobOptions, build_template
from sqla_queue.sql.labels import Labelling

P = ParamSpec("P")
Called = ParamSpec("Called")
R = TypeVar("R")


class Signature(Protocol):
    """What enqueueing needs to know of a handler."""

    name: str
    function: Callable[..., Any]
    batch_size: int | None

    @property
    def codec(self) -> ArgumentCodec: ...

    def bind(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Mapping[str, object]: ...


class Enqueueable(Generic[P]):
    """A task with its options. `P` are the arguments that `enqueue()` takes for it."""

    def __init__(
        self,
        handler: Signature,
        labelling: Labelling,
        hooks: Sequence[EnqueueHook],
        options: JobOptions,
    ) -> None:
        self.handler = handler
        self.columns = labelling.columns
        self._labelling = labelling
        self._hooks = hooks
        self._options = options
        self._template = build_template(labelling, handler.name, options)

    @property
    def name(self) -> str:
        return self.handler.name

    @property
    def queue(self) -> str:
        return str(self._template.values["queue"])

    def using(self, **options: Unpack[JobOptions]) -> Self:
        """The same task with other options, for one enqueue or many."""
        merged = self._options | options
        merged["columns"] = {**self._options.get("columns", {}), **options.get("columns", {})}
        for given, other in (("delay", "run_at"), ("run_at", "delay")):
            if given in options and other not in options:
                merged.pop(other, None)  # type: ignore[misc]
        changed = copy.copy(self)
        changed._options = merged
        changed._template = build_template(self._labelling, self.name, merged)
        merged["after"] = changed._template.after  # it may have been an iterator
        return changed

    def enqueue_in(
        self, session: Session, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> JobHandle:
        """What `enqueue(session, task, ...)` does."""
        self.check_columns()
        arguments = self._snapshot(session, self.handler.bind(args, kwargs))
        job = NewJob(self._template, arguments, JobHandle(self.name), self._headers())
        self._template.check_parents(buffer.newest_first(session))
        buffer.add(session, job)
        return job.handle

    def enqueue_many_in(self, session: Session, calls: Iterable[Mapping[str, Any]]) -> JobBatch:
        """What `enqueue_many(session, task, ...)` does."""
        self.check_columns()
        if self.handler.batch_size:
            calls = (self.handler.bind((), call) for call in calls)
        return bulk.enqueue_many(
            session,
            self._template,
            self.handler.codec,
            calls,
            lambda call: self._snapshot(session, call),
            self._headers(),
        )

    def insert_on(self, connection: Connection, headers: dict[str, str]) -> None:
        """Insert one job without arguments, at once."""
        arguments = self.handler.codec.snapshot({})
        headers = (self._headers() or {}) | headers
        job = NewJob(self._template, arguments, JobHandle(self.name), headers)
        insert(connection, self._template.columns, [job])

    def check_columns(self) -> None:
        self._template.check_columns()

    def _snapshot(self, session: Session, arguments: Mapping[str, object]) -> Snapshot:
        snapshot = self.handler.codec.snapshot(arguments)
        for name, states in snapshot.instances.items():
            for state in states:
                if state.identity is None and state.session is not session:
                    raise snapshot.codec.refusal(
                        name, "is not in this session: call session.add() on it first"
                    )
        return snapshot

    def _headers(self) -> dict[str, str] | None:
        return headers_for(self._hooks, self.name, self.queue) if self._hooks else None

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


class Task(Enqueueable[P], Generic[P, Called, R]):
    """What `@jobs.task` returns. It is still callable as the function that it was."""

    def __call__(self, /, *args: Called.args, **kwargs: Called.kwargs) -> R:
        function: Callable[Called, R] = self.handler.function
        return function(*args, **kwargs)
