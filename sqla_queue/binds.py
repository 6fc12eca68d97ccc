"""The engines and sessionmakers that an application gives a queue."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, copy_context
from functools import cached_property
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncEngine, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import Mapper, scoped_session, sessionmaker

from sqla_queue.connections import engines
from sqla_queue.db.sessions import engine_for, sync_session
from sqla_queue.errors import DefinitionError
from sqla_queue.schema import columns_of
from sqla_queue.session import AsyncQueueSession, QueueSession

Bind = (
    Engine
    | AsyncEngine
    | sessionmaker[Any]
    | async_sessionmaker[Any]
    | scoped_session[Any]
    | async_scoped_session[Any]
)
Maker = sessionmaker[Any] | async_sessionmaker[Any]
Application = Callable[[], AbstractContextManager[object]]
"""Gives the context that an application's code must run in, as Flask's `app.app_context` does."""


class Binds:
    """False while there are none. Binding a queue again gives it a new one of these."""

    def __init__(
        self, mapper: Mapper[Any], binds: Sequence[Bind], application: Application | None = None
    ) -> None:
        self.application = application
        self._columns = columns_of(mapper.class_)
        self._makers = [_maker(bind) for bind in binds]
        self.scoped = [b for b in binds if isinstance(b, scoped_session | async_scoped_session)]
        self._engine: Engine | None = None
        self._found_for: object = None
        self.context = Context()
        """The context variables under which the engine was found, such as Flask's application."""
        if not binds:
            return
        # A sessionmaker may get its engine later, or only inside an application's context.
        with suppress(UnboundExecutionError, RuntimeError):
            self._find_engine()
        for other in self._makers[1:]:
            with suppress(UnboundExecutionError, RuntimeError):
                engines.adopt(engine_for(sync_session(other()), self._columns))

    def __bool__(self) -> bool:
        return bool(self._makers)

    def require(self) -> None:
        if not self:
            raise DefinitionError(
                f"The queue of {self._columns.mapper.class_.__name__} has no database yet. "
                "Call its bind() with an engine or a sessionmaker first"
            )

    @property
    def engine(self) -> Engine:
        """The engine of the queue's table. For an `AsyncEngine`, the sync one that it wraps."""
        self.require()
        try:
            # Tests, for one, point a sessionmaker at another database with configure().
            is_current = self._found_for == self._configuration()
            return self._engine if self._engine and is_current else self._find_engine()
        except (UnboundExecutionError, RuntimeError) as error:
            raise DefinitionError(
                f"The sessions of {self._columns.mapper.class_.__name__}'s queue have no engine. "
                "Bind the sessionmaker first. With Flask-SQLAlchemy, bind the queue with "
                "context=app.app_context, or start the worker inside `with app.app_context():`"
            ) from error

    def maker(self, *, is_async: bool) -> Maker:
        """The application's sessionmaker of this kind, or else the one of the other kind."""
        alike = (each for each in self._makers if isinstance(each, async_sessionmaker) == is_async)
        return next(alike, self._makers[0])

    @cached_property
    def awaits_psycopg(self) -> bool:
        """Whether the sessions of `async def` handlers connect through psycopg."""
        maker = self.maker(is_async=True)
        if not isinstance(maker, async_sessionmaker):
            return True
        return engine_for(sync_session(maker()), self._columns).dialect.driver == "psycopg"

    def _configuration(self) -> tuple[object, object]:
        return self._makers[0].kw.get("bind"), self._makers[0].kw.get("binds")

    def _find_engine(self) -> Engine:
        with (self.application or nullcontext)():
            engine = engine_for(sync_session(self._makers[0]()), self._columns)
            context = copy_context()
        engines.adopt(engine)
        self._engine, self._found_for, self.context = engine, self._configuration(), context
        return engine


def _maker(bind: Bind) -> Maker:
    if isinstance(bind, scoped_session | async_scoped_session):
        return _maker(bind.session_factory)
    if isinstance(bind, sessionmaker | async_sessionmaker):
        return bind
    if isinstance(bind, Engine):
        return sessionmaker(bind, class_=QueueSession)
    if isinstance(bind, AsyncEngine):
        return async_sessionmaker(bind, class_=AsyncQueueSession)
    # The message names only the type, because a URL given as a string would show its password.
    raise DefinitionError(
        "A queue needs an Engine, an AsyncEngine or a sessionmaker, "
        f"not {type(bind).__name__}. For a URL, call create_engine() first"
    )
