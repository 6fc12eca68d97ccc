"""What a worker's handlers run with: their sessions, pools, committers and hooks."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from sqlalchemy import Dialect, Engine

from sqla_queue.connections import tracking
from sqla_queue.db.sessions import engine_for, sync_session
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.environment import ConnectionUse, Environment, Host
from sqla_queue.handling.handler import Handler
from sqla_queue.handling.hot_rows import RowTurns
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
        connection_use: ConnectionUse,
        hooks_for: HooksFor,
        variables: Context,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.connection_use = connection_use
        self.variables = variables
        self.loop = loop
        self.committers: list[Committer] = []
        self._hooks_for = hooks_for
        # A queue and its tenants' copies of it have the same host.
        self._sessions: dict[Host, HandlerSessions] = {}
        self._shared: dict[tuple[Host, bool], tuple[Environment, Committer]] = {}
        self._turns: WeakValueDictionary[str | None, RowTurns] = WeakValueDictionary()
        self._copies: dict[Engine, set[Engine]] = defaultdict(set)
        """For each of the application's engines, the copies that handlers connect through."""
        for definition in definitions:
            self._add(definition)

    def runners(
        self, definition: QueueDefinition, on_enqueue: Callable[[], None]
    ) -> dict[str, Runner]:
        """A runner for each of a queue's tasks, by name."""
        environments = {
            is_async: replace(self._environment(definition, is_async), on_enqueue=on_enqueue)
            for is_async in _kinds(definition)
        }
        return {
            name: definition.runner(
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
        for each in self._sessions.values():
            each.dispose()

    async def dispose_async(self) -> None:
        for each in self._sessions.values():
            await each.dispose_async()

    def _add(self, definition: QueueDefinition) -> None:
        for handler in definition.handlers.values():
            handler.check()
        self._sessions[definition.host] = sessions = HandlerSessions(definition.binds)
        for is_async in _kinds(definition):
            open_session = sessions.factory(is_async=is_async)
            engine = engine_for(sync_session(open_session()), definition.columns)
            tracking.track(engine)
            self._copies[definition.binds.engine].add(engine)
            self.committers.append(committer := Committer(definition.columns, engine))
            environment = replace(
                definition.environment(open_session, is_async=is_async),
                connection_use=self.connection_use,
                sharing=committer.sharing,
            )
            self._shared[definition.host, is_async] = environment, committer

    def _environment(self, definition: QueueDefinition, is_async: bool) -> Environment:
        environment, committer = self._shared[definition.host, is_async]
        if definition.tenancy is None or definition.schema is None:
            return environment
        translate = partial(definition.tenancy.options, schema=definition.schema)
        sessions = self._sessions[definition.host]
        open_session = sessions.factory(is_async=is_async, translate=translate)
        engine = engine_for(sync_session(open_session()), definition.columns)
        return replace(
            environment,
            open_session=open_session,
            # Tenants' rows have the same keys, and yet their jobs need not take turns on them.
            connection_use=replace(self.connection_use, turns=self._turns_of(definition)),
            sharing=committer.sharing_for(engine, definition.reach),
        )

    def _turns_of(self, definition: QueueDefinition) -> RowTurns:
        """The queues and both kinds of handler of one tenant share these."""
        return self._turns.setdefault(definition.schema, RowTurns())


def _kinds(definition: QueueDefinition) -> set[bool]:
    return {handler.is_async for handler in definition.handlers.values()}
