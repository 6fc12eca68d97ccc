"""One synchronous operation, offered on every kind of session."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import lru_cache, update_wrapper
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast, overload

from sqlalchemy import Connection, Engine, Table, Update, update
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import Mapper, Session, scoped_session

from sqla_queue.db.citus_commits import commit_as_one
from sqla_queue.errors import DefinitionError
from sqla_queue.internals import sessions as internals
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.schema.install import require_postgresql

SyncSessions = Session | scoped_session[Any]
AsyncSessions = AsyncSession | async_scoped_session[Any]
AnySession = SyncSessions | AsyncSessions

P = ParamSpec("P")
R = TypeVar("R")


def _current(session: AnySession) -> Session | AsyncSession:
    if isinstance(session, Session | AsyncSession):
        return session
    if isinstance(session, scoped_session | async_scoped_session):
        return _current(session())
    raise TypeError(
        f"The first argument must be a Session or an AsyncSession, not {type(session).__name__}"
    )


def sync_session(session: AnySession) -> Session:
    current = _current(session)
    return current.sync_session if isinstance(current, AsyncSession) else current


def run_on(session: AnySession, operation: Callable[[Session], Any]) -> Any:
    """Run `operation` now, or return a coroutine if the session is an async one."""
    current = _current(session)
    return current.run_sync(operation) if isinstance(current, AsyncSession) else operation(current)


def connection_for(session: Session, c: QueueColumns) -> Connection:
    """The session's connection for the queue's table: the primary's, if it also uses replicas."""
    return connection_to_write(session, c.mapper)


def connection_to_write(session: Session, mapper: Mapper[Any] | None) -> Connection:
    _refuse_shards(session)
    return ready_to_write(session.connection(bind_arguments=as_write(mapper)))


def ready_to_write(connection: Connection) -> Connection:
    require_postgresql(connection.dialect)
    commit_as_one(connection)
    return connection


def as_write(mapper: Mapper[Any] | None) -> dict[str, Any]:
    """The arguments of `get_bind()` for a write to the mapper's table."""
    return {"mapper": mapper, "clause": None if mapper is None else _a_write(mapper)}


def engine_for(session: Session, c: QueueColumns) -> Engine:
    _refuse_shards(session)
    return session.get_bind(**as_write(c.mapper)).engine


def _refuse_shards(session: Session) -> None:
    if isinstance(session, ShardedSession):
        raise DefinitionError(
            "A queue is on one server, so a ShardedSession can only enqueue() and publish(). For "
            "all else use the shard's own engine, and run a worker for each shard"
        )


def translation_of(session: Session, c: QueueColumns) -> Any:
    """The session's `schema_translate_map` for the queue. This begins no transaction."""
    if session.in_transaction():
        options = {**connection_for(session, c).get_execution_options()}
    else:  # from SQLAlchemy 2.1 on, a session has options of its own
        own = getattr(session, "execution_options", {})
        options = {**engine_for(session, c).get_execution_options(), **own}
    return options.get("schema_translate_map")


@contextmanager
def routed_as_write(session: Session, c: QueueColumns) -> Iterator[None]:
    """Keep ORM queries on the primary for a block.

    A session that routes reads to replicas may ignore a `bind` argument, so its `get_bind()` is
    wrapped to take every query for a write.
    """
    get_bind = session.get_bind
    if getattr(get_bind, "__func__", None) is Session.get_bind:  # the default uses no replicas
        yield
        return
    to_primary = {"get_bind": lambda **given: get_bind(**given | {"clause": _a_write(c.mapper)})}
    restore = internals.override(session, to_primary)
    try:
        yield
    finally:
        restore()


@lru_cache(maxsize=256)
def _a_write(mapper: Mapper[Any]) -> Update:
    """A clause that keeps a session which routes reads to replicas on the primary."""
    return update(cast(Table, mapper.local_table))


class SessionFunction(Generic[P, R]):
    """A function that takes a session first, and is awaited if that session is async.

    As an attribute of a session class, it is a method.
    """

    def __init__(self, operation: Callable[Concatenate[Session, P], R]) -> None:
        self._operation = operation
        update_wrapper(self, operation)

    @overload
    def __call__(self, session: SyncSessions, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(
        self, session: AsyncSessions, /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    def __call__(self, session: AnySession, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return run_on(session, lambda current: self._operation(current, *args, **kwargs))

    @overload
    def __get__(self, session: None, owner: type) -> Self: ...
    @overload
    def __get__(self, session: Session, owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(
        self, session: AsyncSession, owner: type
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, session: Session | AsyncSession | None, owner: type) -> Any:
        return self if session is None else MethodType(self, session)


class SessionMethod(Generic[P, R]):
    """A method that takes a session first, and is awaited if that session is async."""

    def __init__(self, method: Callable[Concatenate[Any, Session, P], R]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> SessionFunction[P, R]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else SessionFunction(MethodType(self._method, instance))
