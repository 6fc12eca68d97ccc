"""What a worker's handlers run with: their sessions, pools, committers and hooks."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import replace

from sqlalchemy import Dialect, Engine

from sqla_queue.connections import tracking
from sqla_queue.db.sessions import engine_for, sync_session
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.environment import Activity, Environment
from sqla_queue.handling.handler import Handler
from sqla_queue.handling.runner import Runner
from sqla_queue.handling.sessions import HandlerSessions
from sqla_queue.worker.committer import Committer
from sqla_queue.worker.definition import QueueDefinition

HooksFor = Callable[[QueueDefinition, Handler], list[AroundHook]]
"""Gives the worker's own hooks for a handler. They enclose the application's hooks."""


class Handlers:
    """Making this opens no connection and starts no thread.

    `def` handlers run with copies of the context `variables`, and `async def` handlers on `loop`.
    """

    def __init__(
        self,
        definitions: Sequence[QueueDefinition],
        activity: Activity,
        hooks_for: HooksFor,
        variables: Context,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.activity = activity
        self.variables = variables
        self.loop = loop
        self.committers: list[Committer] = []
        self._hooks_for = hooks_for
        self._sessions: list[HandlerSessions] = []
        self._environments: dict[tuple[QueueDefinition, bool], Environment] = {}
        self._copies: dict[Engine, set[Engine]] = defaultdict(set)
        """For each of the application's engines, the copies that handlers connect through."""
        for definition in definitions:
            self._add(definition)

    def runners(
        self, definition: QueueDefinition, on_enqueue: Callable[[], None]
    ) -> dict[str, Runner]:
        """A runner for each of a queue's tasks, by name."""
        environments = {
            is_async: replace(environment, on_enqueue=on_enqueue)
            for (owner, is_async), environment in self._environments.items()
            if owner is definition
        }
        return {
            name: Runner(
                handler,
                [*self._hooks_for(definition, handler), *definition.around],
                environments[handler.is_async],
            )
            for name, handler in definition.handlers.items()
        }

    def dialects(self, engine: Engine) -> set[Dialect]:
        """The dialects of an engine and its copies, under which their connections are tracked."""
        return {each.dialect for each in (engine, *self._copies[engine])}

    def expire_pools(self, engine: Engine) -> None:
        """Have the handlers' connections to this engine's server replaced before their next use."""
        for each in self._copies[engine]:
            tracking.expire_pool(each)

    def dispose(self) -> None:
        for each in self._sessions:
            each.dispose()

    async def dispose_async(self) -> None:
        for each in self._sessions:
            await each.dispose_async()

    def _add(self, definition: QueueDefinition) -> None:
        self._sessions.append(sessions := HandlerSessions(definition.binds))
        for is_async in {handler.is_async for handler in definition.handlers.values()}:
            open_session = sessions.factory(is_async=is_async)
            engine = engine_for(sync_session(open_session()), definition.columns)
            tracking.track(engine)
            self._copies[definition.binds.engine].add(engine)
            self.committers.append(committer := Committer(definition.columns, engine))
            self._environments[definition, is_async] = replace(
                definition.environment(open_session, is_async=is_async),
                activity=self.activity,
                sharing=committer.sharing,
            )
