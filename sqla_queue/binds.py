"""The engines and sessionmakers that an application gives a queue, and handlers' sessions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Dialect, Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import (
    AsyncEngine,
    async_scoped_session,
    async_sessionmaker,
)
from sqlalchemy.orm import Mapper, Session, scoped_session, sessionmaker

from sqla_queue.connections import engines
from sqla_queue.connections.libpq import needs_both_kinds
from sqla_queue.errors import DefinitionError
from sqla_queue.operations.sessions import engine_for, sync_session
from sqla_queue.schema import columns_of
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
        self._columns = columns_of(mapper.class_)
        self._makers = [_maker(bind) for bind in binds]
        self._engine: Engine | None = None
        self._found_for: object = None
        self.context = Context()
        """The context variables under which the engine was found, such as Flask's application."""
        # A sessionmaker may get its engine later, or only inside an application's context.
        with suppress(UnboundExecutionError, RuntimeError):
            self._find_engine()
        for other in self._makers[1:]:
            with suppress(UnboundExecutionError, RuntimeError):
                engines.adopt(engine_for(sync_session(other()), self._columns))

    @property
    def engine(self) -> Engine:
        """The engine of the queue's table. For an `AsyncEngine`, the sync one that it wraps."""
        try:
            # Tests, for one, point a sessionmaker at another database with configure().
            is_current = self._found_for == self._configuration()
            return self._engine if self._engine and is_current else self._find_engine()
        except (UnboundExecutionError, RuntimeError) as error:
            raise DefinitionError(
                f"The sessions of {self._columns.mapper.class_.__name__}'s queue have no engine. "
                "Bind the sessionmaker first. With Flask-SQLAlchemy, create the queue or start "
                "the worker inside `with app.app_context():`"
            ) from error

    def maker(self, *, is_async: bool) -> _Maker:
        """The application's sessionmaker of that kind if it gave one, or else its other."""
        alike = (each for each in self._makers if isinstance(each, async_sessionmaker) == is_async)
        return next(alike, self._makers[0])

    def _configuration(self) -> tuple[object, object]:
        return self._makers[0].kw.get("bind"), self._makers[0].kw.get("binds")

    def _find_engine(self) -> Engine:
        engine = engine_for(sync_session(self._makers[0]()), self._columns)
        engines.adopt(engine)
        self._engine, self._found_for, self.context = engine, self._configuration(), copy_context()
        return engine


class HandlerSessions:
    """Opens `ctx.session` like the application's sessions, with their class and their events.

    Its connections come from pools of the worker's own, so that neither side starves the other.
    A handler of the kind that the application has no engine for gets a twin of the other.
    """

    def __init__(self, binds: Binds) -> None:
        self._binds = binds
        # Each engine has a dialect of its own, which its `execution_options()` copies share.
        self._pooled: dict[tuple[Dialect, bool], Engine] = {}

    def factory(self, *, is_async: bool) -> Callable[[], Any]:
        maker = self._binds.maker(is_async=is_async)
        options = {**maker.kw, "autobegin": True}
        async_class: Any = AsyncQueueSession
        if isinstance(maker, async_sessionmaker):
            async_class = maker.class_
            sync_class = options.pop("sync_session_class", None) or async_class.sync_session_class
        else:
            sync_class = maker.class_
        stand_in = self._stand_ins(is_async)

        def rebind(bind: Any) -> Any:
            engine = stand_in(getattr(bind, "sync_engine", bind))
            return AsyncEngine(engine) if is_async else engine

        if options.get("bind"):
            options["bind"] = rebind(options["bind"])
        if options.get("binds"):
            options["binds"] = {key: rebind(bind) for key, bind in options["binds"].items()}
        if sync_class.get_bind is not Session.get_bind:
            sync_class = _redirected(sync_class, stand_in, self._binds.context)
        if is_async:
            options["sync_session_class"] = _with_queue_methods(sync_class)
        return partial(_with_queue_methods(async_class if is_async else sync_class), **options)

    def dispose(self) -> None:
        for (_, is_async), engine in self._pooled.items():
            if not is_async:
                engine.dispose()

    async def dispose_async(self) -> None:
        for (_, is_async), engine in self._pooled.items():
            if is_async:
                await AsyncEngine(engine).dispose()

    def _stand_ins(self, is_async: bool) -> Callable[[object], Engine]:
        """Gives the worker's engine for each of the application's."""
        made: WeakKeyDictionary[Engine, Engine] = WeakKeyDictionary()

        def stand_in(engine: object) -> Engine:
            if not isinstance(engine, Engine):
                raise DefinitionError(
                    "A worker cannot share one connection among its handlers: bind the "
                    "sessionmaker to an engine. To run jobs in a test's transaction, use drain()"
                )
            if engine not in made:
                if any(engine.pool is own.pool for own in list(self._pooled.values())):
                    return engine
                if engine.dialect.name != "postgresql":  # a second database of the application's
                    if engine.dialect.is_async == is_async:
                        return engine
                    raise needs_both_kinds(engine, f"one of its binds is {engine.dialect.name}")
                key = (engine.dialect, is_async)
                if key not in self._pooled:
                    self._pooled.setdefault(key, engines.for_handlers(engine, is_async=is_async))
                made.setdefault(engine, engines.behaving_like(engine, self._pooled[key]))
            return made[engine]

        return stand_in


def _redirected(session_class: Any, stand_in: Callable[[object], Engine], context: Context) -> Any:
    """For a session class that chooses its engines itself."""

    def get_bind(session: Session, *args: Any, **kwargs: Any) -> Engine:
        choose = partial(session_class.get_bind, session, *args, **kwargs)
        try:
            chosen = choose()
        except RuntimeError:  # Flask-SQLAlchemy's answer outside an application context
            chosen = context.copy().run(choose)
        return stand_in(chosen)

    return type(session_class.__name__, (session_class,), {"get_bind": get_bind})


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
