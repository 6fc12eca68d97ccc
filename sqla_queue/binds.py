"""The engines and sessionmakers that an application gives a queue, and handlers' sessions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import (
    AsyncEngine,
    async_scoped_session,
    async_sessionmaker,
)
from sqlalchemy.orm import Mapper, scoped_session, sessionmaker

from sqla_queue.connections import engines
from sqla_queue.errors import DefinitionError
from sqla_queue.operations.sessions import sync_session
from sqla_queue.session import AsyncQueueSession, QueueSession, QueueSessionMixin

Bind = (
    Engine
    | AsyncEngine
    | sessionmaker[Any]
    | async_sessionmaker[Any]
    | scoped_session[Any]
    | async_scoped_session[Any]
)
_Maker = sessionmaker[Any] | async_sessionmaker[Any]


class Binds:
    def __init__(self, mapper: Mapper[Any], binds: Sequence[Bind]) -> None:
        self._mapper = mapper
        self._makers = [_maker(bind) for bind in binds]
        # A sessionmaker may get its engine later, or only inside an application's context.
        with suppress(UnboundExecutionError, RuntimeError):
            _ = self.engine

    @cached_property
    def engine(self) -> Engine:
        """The engine of the queue's table. For an `AsyncEngine`, the sync one that it wraps."""
        engine = sync_session(self._makers[0]()).get_bind(self._mapper).engine
        engines.adopt(engine)
        return engine

    def maker(self, *, is_async: bool) -> _Maker:
        """The application's sessionmaker of that kind if it gave one, or else its other."""
        alike = (each for each in self._makers if isinstance(each, async_sessionmaker) == is_async)
        return next(alike, self._makers[0])


class HandlerSessions:
    """Opens `ctx.session` like the application's sessions, with their class and their events.

    A handler of the kind that the application has no engine for gets a twin of the other.
    """

    def __init__(self, binds: Binds, search_path: str, *, shares_event_loop: bool) -> None:
        self._binds = binds
        self._search_path = search_path
        self._shares_event_loop = shares_event_loop
        self._own_engines: list[Engine] = []

    def factory(self, *, is_async: bool) -> Callable[[], Any]:
        maker = self._binds.maker(is_async=is_async)
        options = dict(maker.kw)
        async_class: Any = AsyncQueueSession
        if isinstance(maker, async_sessionmaker):
            async_class = maker.class_
            sync_class = options.pop("sync_session_class", None) or async_class.sync_session_class
        else:
            sync_class = maker.class_
        is_foreign = isinstance(maker, async_sessionmaker) != is_async
        if is_foreign and not (options.get("bind") or options.get("binds")):
            # Its own get_bind() would choose an engine of the wrong kind.
            sync_class, options = QueueSession, {"bind": self._binds.engine}

        adapt = cache(partial(self._adapt, is_async=is_async))
        if options.get("bind"):
            options["bind"] = adapt(options["bind"])
        if options.get("binds"):
            options["binds"] = {key: adapt(bind) for key, bind in options["binds"].items()}
        options["autobegin"] = True
        if is_async:
            options["sync_session_class"] = _with_queue_methods(sync_class)
        return partial(_with_queue_methods(async_class if is_async else sync_class), **options)

    def dispose(self) -> None:
        for engine in self._own_engines:
            if not engine.dialect.is_async:
                engine.dispose()

    async def dispose_async(self) -> None:
        for engine in self._own_engines:
            if engine.dialect.is_async:
                await AsyncEngine(engine).dispose()

    def _adapt(self, bind: Any, *, is_async: bool) -> Any:
        engine = bind.sync_engine if isinstance(bind, AsyncEngine) else bind
        if not isinstance(engine, Engine):
            raise DefinitionError(
                "A worker cannot share one connection among its handlers: bind the sessionmaker "
                "to an engine. To run jobs inside a test's transaction, use drain()"
            )
        if engine.dialect.is_async != is_async:
            engine = engines.twin(engine, self._search_path)
            self._own_engines.append(engine)
        elif is_async and not self._shares_event_loop:  # its connections belong to another loop
            engine = engines.with_own_pool(engine, keep_listeners=True)
            self._own_engines.append(engine)
        engine = engines.transactional(engine)
        return AsyncEngine(engine) if is_async else engine


def _maker(bind: Bind) -> _Maker:
    if isinstance(bind, scoped_session | async_scoped_session):
        return _maker(bind.session_factory)
    if isinstance(bind, sessionmaker | async_sessionmaker):
        return bind
    if isinstance(bind, Engine):
        return sessionmaker(bind, class_=QueueSession)
    if isinstance(bind, AsyncEngine):
        return async_sessionmaker(bind, class_=AsyncQueueSession)
    # Not its repr, which for a URL in a string would show the password.
    raise DefinitionError(
        "A queue needs an Engine, an AsyncEngine or a sessionmaker, "
        f"not {type(bind).__name__}. For a URL, call create_engine() first"
    )


def _with_queue_methods(session_class: Any) -> Any:
    if issubclass(session_class, QueueSessionMixin):
        return session_class
    return type(session_class.__name__, (session_class, QueueSessionMixin), {})
