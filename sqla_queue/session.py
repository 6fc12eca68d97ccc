"""What a session can do with queues: as plain functions, and as methods of a mixin."""

from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, ParamSpec, Protocol, Unpack, cast, overload

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from sqla_queue.claims import settle
from sqla_queue.claims.claim import ClaimOptions, M, claim_rows
from sqla_queue.db.sessions import (
    AnySession,
    AsyncSessions,
    SessionFunction,
    SyncSessions,
    run_on,
    sync_session,
)
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.handles import JobBatch, JobHandle
from sqla_queue.jobs.rows import RowOptions, add_row
from sqla_queue.publish import ChannelOptions, E, Publishable, TopicOptions, publish_in
from sqla_queue.schema import QueueMixin
from sqla_queue.task import Enqueueable, add_job, add_jobs

P = ParamSpec("P")


@overload
def enqueue(
    session: AnySession, task: Enqueueable[P], /, *args: P.args, **kwargs: P.kwargs
) -> JobHandle: ...
@overload
def enqueue(session: AnySession, row: QueueMixin, /, **options: Unpack[RowOptions]) -> None: ...
def enqueue(session: AnySession, target: Any, /, *args: Any, **kwargs: Any) -> JobHandle | None:
    """Add a job, or a `QueueMixin` row, to the session's transaction. Like `add()`, no I/O."""
    if isinstance(target, Enqueueable):
        return add_job(sync_session(session), target, args, kwargs)
    if isinstance(target, QueueMixin):
        if args:
            raise ArgumentError("A row is enqueued with no arguments, and with options by keyword")
        add_row(sync_session(session), target, cast(RowOptions, kwargs))
        return None
    raise _not_a_task(target)


@SessionFunction
def enqueue_many(
    session: Session, task: Enqueueable[...], calls: Iterable[Mapping[str, Any]], /
) -> JobBatch:
    """Insert one job per dict of keyword arguments, now, in the session's transaction."""
    if not isinstance(task, Enqueueable):
        raise _not_a_task(task)
    return add_jobs(session, task, calls)


@overload
def claim(session: SyncSessions, model: type[M], /, **options: Unpack[ClaimOptions]) -> list[M]: ...
@overload
def claim(
    session: AsyncSessions, model: type[M], /, **options: Unpack[ClaimOptions]
) -> Coroutine[Any, Any, list[M]]: ...
def claim(session: AnySession, model: type[M], /, **options: Unpack[ClaimOptions]) -> Any:
    """Lease due rows by priority, due time and key. Commit to let go of their row locks."""
    return run_on(session, lambda current: claim_rows(current, model, options))


@overload
def publish(
    session: AnySession, topic: Publishable[E], event: E, /, **options: Unpack[TopicOptions]
) -> None: ...
@overload
def publish(
    session: AnySession, channel: str, /, payload: object = None, **options: Unpack[ChannelOptions]
) -> None: ...
def publish(session: AnySession, target: Any, /, payload: Any = None, **options: Any) -> None:
    """Send an event to a channel or a topic when the session commits. Like `add()`, no I/O."""
    publish_in(sync_session(session), target, payload, options)


heartbeat = SessionFunction(settle.heartbeat)
complete = SessionFunction(settle.complete)
fail = SessionFunction(settle.fail)
release = SessionFunction(settle.release)


class _Syncs(Protocol):
    def flush(self) -> None: ...


class _Awaits(Protocol):
    async def flush(self) -> None: ...


class QueueSessionMixin:
    """Gives a subclass of `Session` or `AsyncSession` the functions above as methods."""

    @overload
    def enqueue(self, task: Enqueueable[P], /, *args: P.args, **kwargs: P.kwargs) -> JobHandle: ...
    @overload
    def enqueue(self, row: QueueMixin, /, **options: Unpack[RowOptions]) -> None: ...
    def enqueue(self: Any, target: Any, /, *args: Any, **kwargs: Any) -> JobHandle | None:
        """Add a job, or a `QueueMixin` row, to this transaction. Like `add()`, no I/O."""
        return enqueue(self, target, *args, **kwargs)  # type: ignore[no-any-return]

    @overload
    def claim(self: _Syncs, model: type[M], /, **options: Unpack[ClaimOptions]) -> list[M]: ...
    @overload
    def claim(
        self: _Awaits, model: type[M], /, **options: Unpack[ClaimOptions]
    ) -> Coroutine[Any, Any, list[M]]: ...
    def claim(self: Any, model: type[M], /, **options: Any) -> Any:
        """Lease due rows by priority, due time and key. Commit to let go of their row locks."""
        return claim(self, model, **options)

    @overload
    def publish(
        self, topic: Publishable[E], event: E, /, **options: Unpack[TopicOptions]
    ) -> None: ...
    @overload
    def publish(
        self, channel: str, /, payload: object = None, **options: Unpack[ChannelOptions]
    ) -> None: ...
    def publish(self: Any, target: Any, /, payload: Any = None, **options: Any) -> None:
        """Send an event to a channel or a topic on commit. Like `add()`, no I/O."""
        publish(self, target, payload, **options)

    enqueue_many = enqueue_many
    heartbeat = heartbeat
    complete = complete
    fail = fail
    release = release


class QueueSession(QueueSessionMixin, Session):
    """A `Session` with the queue's methods: `sessionmaker(engine, class_=QueueSession)`."""


class AsyncQueueSession(QueueSessionMixin, AsyncSession):
    """An `AsyncSession` with the queue's methods. Those that do I/O are awaited."""

    sync_session_class = QueueSession


def _not_a_task(target: object) -> ArgumentError:
    return ArgumentError(
        f"Cannot enqueue {target!r:.80}. Pass a function decorated with @jobs.task, without "
        "calling it, or jobs.named(...) for its name, or an instance of a QueueMixin model"
    )
