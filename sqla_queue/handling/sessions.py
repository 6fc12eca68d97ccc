"""Opening `ctx.session` like the application's sessions, with their class and their events."""

from collections.abc import Callable, Mapping
from contextvars import Context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker
from sqlalchemy.orm import Session

from sqla_queue.binds import Binds, Maker
from sqla_queue.connections import engines
from sqla_queue.connections.libpq import needs_both_kinds
from sqla_queue.errors import DefinitionError
from sqla_queue.handling.job_session import job_session_class
from sqla_queue.handling.pool import handler_engine
from sqla_queue.session import AsyncQueueSession, QueueSessionMixin

GetBind = Callable[..., Engine | Connection]
Translate = Callable[[Mapping[str, Any]], dict[str, Any]]
"""Gives the execution options to add to the present ones, to reach one tenant's tables."""


def session_factory(
    maker: Maker, *, is_async: bool, get_bind: GetBind | None = None, **overrides: Any
) -> Callable[[], Any]:
    """Makes sessions as `maker` does, but of either kind and with the queue's methods."""
    options = {**maker.kw, "autobegin": True, "close_resets_only": False, **overrides}
    options.pop("sync_session_class", None)
    sync_class = _sync_class(maker)
    if get_bind:
        sync_class = type(sync_class.__name__, (sync_class,), {"get_bind": get_bind})
    sync_class = job_session_class(_with_queue_methods(sync_class))
    if not is_async:
        return partial(sync_class, **options)
    async_class = maker.class_ if isinstance(maker, async_sessionmaker) else AsyncQueueSession
    return partial(_with_queue_methods(async_class), sync_session_class=sync_class, **options)


class HandlerSessions:
    """A worker's sessions, from pools of its own, so that neither side starves the other.

    If the application has only a sync engine, or only an async one, the other is made from it.
    """

    def __init__(self, binds: Binds) -> None:
        self._binds = binds
        # Each engine has a dialect of its own, which its `execution_options()` copies share.
        self._pooled: dict[tuple[Dialect, bool], Engine] = {}
        self._factories: dict[bool, Callable[[], Any]] = {}

    def factory(self, *, is_async: bool, translate: Translate | None = None) -> Callable[[], Any]:
        """With `translate`, the sessions are one tenant's. They share the pools of all others."""
        maker = self._binds.maker(is_async=is_async)
        stand_in, sync_class = self._stand_ins(is_async, translate), _sync_class(maker)

        def rebind(bind: Any) -> Any:
            engine = stand_in(getattr(bind, "sync_engine", bind))
            return AsyncEngine(engine) if is_async else engine

        overrides = {}
        if bind := maker.kw.get("bind"):
            overrides["bind"] = rebind(bind)
        if binds := maker.kw.get("binds"):
            overrides["binds"] = {key: rebind(bind) for key, bind in binds.items()}
        # A session's own options, which SQLAlchemy 2.1 allows, would override its engine's.
        if translate and "schema_translate_map" in (own := maker.kw.get("execution_options") or {}):
            overrides["execution_options"] = {**own, **translate(own)}
        if sync_class.get_bind is not Session.get_bind:
            get_bind = _redirected(sync_class, stand_in, self._binds.context)
            return session_factory(maker, is_async=is_async, get_bind=get_bind, **overrides)
        if is_async not in self._factories:  # all tenants share its session class
            self._factories[is_async] = session_factory(maker, is_async=is_async)
        return partial(self._factories[is_async], **overrides)

    def dispose(self) -> None:
        for (_, is_async), engine in self._pooled.items():
            if not is_async:
                engine.dispose()

    async def dispose_async(self) -> None:
        for (_, is_async), engine in self._pooled.items():
            if is_async:
                await AsyncEngine(engine).dispose()

    def _stand_ins(self, is_async: bool, translate: Translate | None) -> Callable[[object], Engine]:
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
                like = engine
                if translate:
                    like = engine.execution_options(**translate(engine.get_execution_options()))
                made.setdefault(engine, handler_engine(like, self._pooled[key]))
            return made[engine]

        return stand_in


def _redirected(
    session_class: Any, stand_in: Callable[[object], Engine], context: Context
) -> GetBind:
    """The `get_bind()` for a session class that chooses its engines itself."""

    def get_bind(session: Session, *args: Any, **kwargs: Any) -> Engine:
        choose = partial(session_class.get_bind, session, *args, **kwargs)
        try:
            chosen = choose()
        except RuntimeError:  # Flask-SQLAlchemy's answer outside an application context
            chosen = context.copy().run(choose)
        return stand_in(chosen)

    return get_bind


def _sync_class(maker: Maker) -> Any:
    if isinstance(maker, async_sessionmaker):
        return maker.kw.get("sync_session_class") or maker.class_.sync_session_class
    return maker.class_


def _with_queue_methods(session_class: Any) -> Any:
    if issubclass(session_class, QueueSessionMixin):
        return session_class
    return type(session_class.__name__, (session_class, QueueSessionMixin), {})
