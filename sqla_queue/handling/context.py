"""What a handler is told of its job."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

import msgspec
from sqlalchemy.orm import Session

from sqla_queue.codec import jsonb
from sqla_queue.db.sessions import connection_for
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.handling import own_columns, waits
from sqla_queue.handling.environment import NO_STATE
from sqla_queue.handling.steps import Steps
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.jobs import dependencies
from sqla_queue.jobs.headers import TICK_HEADER
from sqla_queue.jobs.steps import Kind
from sqla_queue.queries.records import JobRecord
from sqla_queue.session import AsyncQueueSession, QueueSession
from sqla_queue.task import Enqueueable, Task

S = TypeVar("S", QueueSession, AsyncQueueSession)
P = ParamSpec("P")
T = TypeVar("T")
Later = Coroutine[Any, Any, T]
Calls = Iterable[Mapping[str, Any]]

if TYPE_CHECKING:  # the standard TypeVar takes a default only from Python 3.13 on
    import typing_extensions

    from sqla_queue.named import NamedTask

    class Untyped(Any):  # type: ignore[misc]
        """A real `Any` in a handler's signature would stop mypy from checking its enqueues."""

    State = typing_extensions.TypeVar("State", default=Untyped)
else:
    State = TypeVar("State")

_MAX_MESSAGE_LENGTH = 500


class JobContext(Generic[S]):
    """What `Context` and `AsyncContext` share. For a batch, it describes the first job."""

    _is_in_async_hook = False

    def __init__(self, transaction: JobTransaction) -> None:
        self._transaction = transaction
        self._jobs = transaction.jobs

    @property
    def session(self) -> S:
        """Opened on first use. Its writes commit with the job's completion, or not at all."""
        if self._is_in_async_hook:
            raise DefinitionError(
                f"An async hook cannot use the sync ctx.session of {self.task!r}. Declare that "
                "handler with `async def`, or use a `def` hook where isinstance(ctx, Context)"
            )
        session: S = self._transaction.session
        return session

    @property
    def job_id(self) -> Any:
        """For a `RowQueue`, the row's primary key."""
        return self._jobs[0].id

    @property
    def job_ids(self) -> list[Any]:
        """For a batch, the job of each item."""
        return [job.id for job in self._jobs]

    @property
    def task(self) -> str:
        return self._jobs[0].task

    @property
    def queue(self) -> str:
        return self._jobs[0].queue

    @property
    def schema(self) -> str | None:
        """For a queue with `schemas=`, the job's schema, to which `session` is translated."""
        return self._jobs[0].schema

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._jobs[0].attempt

    @property
    def max_attempts(self) -> int:
        return self._jobs[0].max_attempts

    @property
    def enqueued_at(self) -> datetime:
        """When the job was first enqueued, on every attempt."""
        return own_columns.of(self._transaction)[0]

    @property
    def columns(self) -> Mapping[str, Any]:
        """The values of the columns that the model adds to its mixin's, by attribute name."""
        return own_columns.of(self._transaction)[1]

    @property
    def run_at(self) -> datetime:
        """When this attempt came due."""
        return datetime.fromtimestamp(max(0.0, self._jobs[0].due), UTC)

    @property
    def tick(self) -> datetime | None:
        """For a job that cron enqueued, the time that it was scheduled for, on every attempt."""
        tick = self.headers.get(TICK_HEADER)
        return None if tick is None else datetime.fromisoformat(tick)

    @property
    def headers(self) -> dict[str, str]:
        """What `on_enqueue` hooks attached."""
        headers = msgspec.json.decode(self._jobs[0].headers or "{}")
        return headers if isinstance(headers, dict) else {}  # plain SQL may have stored anything

    @property
    def dead_job(self) -> JobRecord | Any:
        """In an `on_dead` hook, the job as it was when it died. Anywhere else it is `None`.

        The type leaves `None` out, so that hooks need not check for it.
        """
        return self._transaction.dead_job

    @property
    def state(self) -> Any:
        """What the queue's lifespan has yielded."""
        state = self._transaction.environment.host.state
        if state is NO_STATE:
            raise DefinitionError(
                "ctx.state is what the queue's lifespan yields, and this queue has none. "
                "Declare one with @jobs.lifespan"
            )
        return state

    @property
    def stopping(self) -> bool:
        """The worker has been asked to stop. The job may still finish within the grace period."""
        return self._transaction.environment.host.is_stopping()

    @property
    def cancelled(self) -> bool:
        """Time to return: the job was cancelled, timed out, lost its lease or is handed back."""
        return self.timed_out or all(job.cancelled for job in self._jobs)

    @property
    def timed_out(self) -> bool:
        return self._transaction.timeout.has_passed

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Report progress. It does no I/O, and others see it within a second."""
        if message is not None:
            message = jsonb.storable_text(str(message), _MAX_MESSAGE_LENGTH)
        try:
            encoded = jsonb.encode({"done": done, "total": total, "message": message}).decode()
        except jsonb.Unstorable as error:
            raise ArgumentError(f"The progress {error}") from None
        for job in self._jobs:
            job.progress = encoded

    @property
    def last_checkpoint(self) -> Any:
        """The state that the job last gave to `checkpoint()`, in any attempt, or else `None`."""
        steps = self._steps
        if not (steps.job.is_first_run or steps.job.checkpoint):
            own_columns.of(self._transaction)
        return steps.last_checkpoint()

    @property
    def _steps(self) -> Steps:
        if self._transaction.steps is None:
            self._transaction.steps = Steps(self._transaction)
        return self._transaction.steps

    def _parent_results(self, session: Session) -> dict[int, Any]:
        c = self._transaction.environment.columns.as_jobs
        if c is None:
            return {}
        return dependencies.parent_results(connection_for(session, c), c, self.job_id)


class Context(JobContext[QueueSession], Generic[State]):
    """The optional first parameter of a `def` handler. `Context[T]` gives `state` a type."""

    if TYPE_CHECKING:

        @property
        def state(self) -> State: ...

    def parent_results(self) -> dict[int, Any]:
        """The results of the jobs named in `after=`, by id, in order of id."""
        return self._parent_results(self.session)

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function, and commit its result with what it wrote through `ctx.session`.

        When the handler runs again, this gives that result and calls nothing.
        """
        result: T = self._take(name, "step", Steps.call, function, args, kwargs)
        return result

    def sleep(self, name: str, duration: Duration) -> None:
        """Go on after this long. Meanwhile the job holds no slot and no connection."""
        self._take(name, "sleep", waits.sleep, duration)

    @overload
    def wait_for(self, name: str, type: type[T], *, timeout: Duration | None = None) -> T: ...
    @overload
    def wait_for(self, name: str, type: Any = Any, *, timeout: Duration | None = None) -> Any: ...
    def wait_for(self, name: str, type: Any = Any, *, timeout: Duration | None = None) -> Any:
        """Sleep until `send()` brings a message of this name, or raise `TimeoutError`."""
        return self._take(name, "wait_for", waits.wait_for, type, timeout)

    @overload
    def run(
        self, name: str, task: Task[P, ..., Later[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def run(self, name: str, task: Task[P, ..., T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, name: str, task: "NamedTask", /, **kwargs: Any) -> Any: ...
    def run(self, name: str, task: Enqueueable[...], /, *args: Any, **kwargs: Any) -> Any:
        """Enqueue a child job, sleep until it ends, and return its result or raise `JobFailed`."""
        return self._take(name, "run", waits.run, task, args, kwargs)

    @overload
    def map(self, name: str, task: Task[..., ..., Later[T]], calls: Calls) -> list[T]: ...
    @overload
    def map(self, name: str, task: Task[..., ..., T], calls: Calls) -> list[T]: ...
    @overload
    def map(self, name: str, task: "NamedTask", calls: Calls) -> list[Any]: ...
    def map(self, name: str, task: Enqueueable[...], calls: Calls) -> Any:
        """Like `run()`, with one child for each dict of arguments. The results are in order."""
        return self._take(name, "map", waits.run_many, task, calls)

    def checkpoint(self, state: object) -> None:
        """Commit `ctx.session` with this state, which a later attempt has as `last_checkpoint`."""
        self._take("", "checkpoint", Steps.checkpoint, state)

    def _take(self, name: str, kind: Kind, function: Callable[..., Any], *args: Any) -> Any:
        steps = self._steps
        return steps.turns.take(function, steps, steps.name(name, kind), *args)


class AsyncContext(JobContext[AsyncQueueSession], Generic[State]):
    """The optional first parameter of an `async def` handler."""

    if TYPE_CHECKING:

        @property
        def state(self) -> State: ...

    async def parent_results(self) -> dict[int, Any]:
        """The results of the jobs named in `after=`, by id, in order of id."""
        return await self.session.run_sync(self._parent_results)

    # These are not `async def`, so that steps are counted in the order in which they are written.

    @overload
    def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[T]: ...
    @overload
    def step(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[T]: ...
    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, and commit its result with what it wrote through `ctx.session`.

        When the handler runs again, this gives that result and calls nothing.
        """
        return self._take(name, "step", Steps.call, function, args, kwargs)

    def sleep(self, name: str, duration: Duration) -> Later[None]:
        """Go on after this long. Meanwhile the job holds no slot and no connection."""
        return self._take(name, "sleep", waits.sleep, duration)

    @overload
    def wait_for(
        self, name: str, type: type[T], *, timeout: Duration | None = None
    ) -> Later[T]: ...
    @overload
    def wait_for(
        self, name: str, type: Any = Any, *, timeout: Duration | None = None
    ) -> Later[Any]: ...
    def wait_for(self, name: str, type: Any = Any, *, timeout: Duration | None = None) -> Any:
        """Sleep until `send()` brings a message of this name, or raise `TimeoutError`."""
        return self._take(name, "wait_for", waits.wait_for, type, timeout)

    @overload
    def run(
        self, name: str, task: Task[P, ..., Later[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[T]: ...
    @overload
    def run(
        self, name: str, task: Task[P, ..., T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[T]: ...
    @overload
    def run(self, name: str, task: "NamedTask", /, **kwargs: Any) -> Later[Any]: ...
    def run(self, name: str, task: Enqueueable[...], /, *args: Any, **kwargs: Any) -> Any:
        """Enqueue a child job, sleep until it ends, and return its result or raise `JobFailed`."""
        return self._take(name, "run", waits.run, task, args, kwargs)

    @overload
    def map(self, name: str, task: Task[..., ..., Later[T]], calls: Calls) -> Later[list[T]]: ...
    @overload
    def map(self, name: str, task: Task[..., ..., T], calls: Calls) -> Later[list[T]]: ...
    @overload
    def map(self, name: str, task: "NamedTask", calls: Calls) -> Later[list[Any]]: ...
    def map(self, name: str, task: Enqueueable[...], calls: Calls) -> Any:
        """Like `run()`, with one child for each dict of arguments. The results are in order."""
        return self._take(name, "map", waits.run_many, task, calls)

    def checkpoint(self, state: object) -> Later[None]:
        """Commit `ctx.session` with this state, which a later attempt has as `last_checkpoint`."""
        return self._take("", "checkpoint", Steps.checkpoint, state)

    def _take(self, name: str, kind: Kind, function: Callable[..., Any], *args: Any) -> Later[Any]:
        steps = self._steps
        return steps.turns.take_async(function, steps, steps.name(name, kind), *args)
