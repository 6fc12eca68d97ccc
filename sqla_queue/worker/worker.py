"""The public `Worker`: how it is launched, stopped and asked about its health.

The work itself is done by its `Services`, which it makes and runs in a thread of its own.
"""

import asyncio
import gc
import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

from sqla_queue.connections import event_loops, tracking
from sqla_queue.connections.retrying import brief
from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.environment import Host
from sqla_queue.handling.handler import Handler
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.executors import own_event_loop
from sqla_queue.worker.health import Health
from sqla_queue.worker.lifespan import Lifespans
from sqla_queue.worker.service import logger
from sqla_queue.worker.services import NOT_STARTED, Services
from sqla_queue.worker.settings import WorkerOptions, WorkerSettings
from sqla_queue.worker.stop_signals import stopping_on_signals

if TYPE_CHECKING:
    from sqla_queue.base_queue import BaseQueue

_TIME_TO_RETURN = 1.0
"""Seconds for which a lifespan outlasts the handlers whose jobs were handed back."""


class Worker:
    """Works the jobs of one or more queues. A worker can be run only once.

    `with` and `async with` run it in the background, and `run()` in the foreground. Under `async
    with`, async handlers run on the caller's event loop.
    """

    def __init__(self, *sources: "BaseQueue", **options: Unpack[WorkerOptions]) -> None:
        self._options = options
        self._definitions = list(dict.fromkeys(queue._definition for queue in sources))
        for definition in self._definitions:
            if not definition.handlers:
                raise DefinitionError(
                    f"The queue of {definition.columns.mapper.class_.__name__} has no handlers. "
                    "Import the modules that define them before starting a worker"
                )
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._has_launched = self._is_stopping = False
        self._hand_back_at = math.inf
        self._services: Services | None = None
        self._attach_to_process()
        if self._settings.schemas and not any(each.tenancy for each in self._definitions):
            raise ArgumentError("Schemas can be chosen only for a queue that has schemas=")
        for definition in self._definitions:
            # An engine may be reachable only in the caller's context, such as Flask's application
            # context. Looking it up now remembers it for the worker's threads, or raises.
            _ = definition.binds.engine

    def _attach_to_process(self) -> None:
        """Take a name from this process, and the context variables for `def` handlers."""
        self._pid = os.getpid()
        self._settings = WorkerSettings.of(self._options)
        self._variables = copy_context()
        self._variables.run(tracking.in_worker.set, True)

    @property
    def name(self) -> str:
        """The worker's name, as `claimed_by` and `workers()` show it."""
        return self._settings.name

    def run(self) -> None:
        """Work until stopped. SIGTERM and SIGINT stop it gracefully, and a second time at once."""
        with stopping_on_signals(self._on_signal), _older_objects_frozen():
            self._launch(None)
            # A signal that lands in another thread doesn't wake this one from an endless wait.
            while not wait([self._ended], timeout=0.2).done:
                pass
            self._ended.result()

    def stop(self, *, now: bool = False) -> None:
        """Ask the worker to stop, without waiting. `now` hands running jobs back at once."""
        self._is_stopping = True
        self._wind_down(0 if now else self._settings.grace)

    def _wind_down(self, grace: float) -> None:
        self._hand_back_at = min(self._hand_back_at, time.monotonic() + grace)
        if services := self._services:
            services.wind_down(self._hand_back_at)

    @property
    def _is_asked_to_stop(self) -> bool:
        return self._hand_back_at < math.inf

    def health(self) -> Health:
        """Return a `Health` that is true while the worker makes progress. This does no I/O."""
        if self._ended.done():
            error = self._ended.exception()
            return Health([f"it has failed: {brief(error)}" if error else "it has stopped"])
        services = self._services
        return (
            Health(services.problems(), services.skipped()) if services else Health([NOT_STARTED])
        )

    def __enter__(self) -> Self:
        self._launch(None)
        with self._stopping_on_error():
            self._started.result()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type or not self._settings.burst:
            self.stop()
        with self._stopping_on_error():
            self._ended.result()

    async def __aenter__(self) -> Self:
        self._launch(asyncio.get_running_loop())
        with self._stopping_on_error():
            await asyncio.shield(asyncio.wrap_future(self._started))
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type or not self._settings.burst:
            self.stop()
        with self._stopping_on_error():
            await asyncio.shield(asyncio.wrap_future(self._ended))

    def _launch(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if self._has_launched:
            raise RuntimeError("A worker runs only once: make another with jobs.worker()")
        self._has_launched = True
        # A worker that was made before a fork would share its name with the parent's.
        if self._pid != os.getpid():
            self._attach_to_process()
        self._definitions = [
            each.hosted_by(Host(is_stopping=lambda: self._is_stopping))
            for each in self._definitions
        ]
        main = partial(copy_context().run, self._main, loop)
        threading.Thread(target=main, name="sqla_queue worker", daemon=True).start()

    def _main(self, loop: asyncio.AbstractEventLoop | None) -> None:
        tracking.in_worker.set(True)
        try:
            self._work(loop)
        except BaseException as error:
            self._ended.set_exception(error)
            if self._started.done():
                logger.error("Worker %s has failed: %s", self.name, brief(error))
            else:
                self._started.set_exception(error)
        else:
            self._let_caller_continue()
            self._ended.set_result(None)

    def _let_caller_continue(self) -> None:
        """Let `with worker` enter its block.

        This is also called when the server is down, so that an application can start without it.
        """
        if not self._started.done():
            self._started.set_result(None)

    def _work(self, callers_loop: asyncio.AbstractEventLoop | None) -> None:
        definitions = self._definitions
        with ExitStack() as stack:
            loop = None
            if any(each.may_await for each in definitions):
                loop = stack.enter_context(_loop_for(definitions, callers_loop))
            for each in definitions:
                each.host.loop = loop
                if home := callers_loop or loop:
                    event_loops.offer_home(each.binds.engine.dialect, home)
            if any(each.lifespan for each in definitions):
                lifespans = Lifespans(definitions, on_end=self.stop)
                held = lifespans.in_thread(lambda: self._hand_back_at, self._on_lifespan_error)
                if not stack.enter_context(held):
                    return
                stack.callback(self._let_handlers_return)
            self._services = services = Services(
                definitions,
                self._settings,
                hooks_for=self._hooks_for,
                variables=self._variables,
                loop=loop if any(each.has_async_handlers for each in definitions) else None,
                on_unreachable=self._let_caller_continue,
                on_schemas=self._on_schemas,
            )
            if self._is_asked_to_stop:  # `stop()` came before there were services to tell
                services.wind_down(self._hand_back_at)
            services.run(
                on_ready=partial(self._on_ready, services),
                on_started=self._let_caller_continue,
                on_ending=self.stop,
            )

    def _let_handlers_return(self) -> None:
        if self._services:
            self._services.claimer.threads.join(_TIME_TO_RETURN)

    def _on_lifespan_error(self, error: BaseException) -> None:
        """Subclasses act here before the worker fails with this error."""

    def _on_ready(self, services: Services) -> None:
        """Subclasses act here when the worker is about to make its first claim."""

    def _on_schemas(self, definition: QueueDefinition, schemas: list[str]) -> None:
        """Subclasses act here before the worker claims in a schema that is new to it."""

    def _on_signal(self, is_repeated: bool) -> None:
        self.stop(now=is_repeated)

    def _hooks_for(self, definition: QueueDefinition, handler: Handler) -> list[AroundHook]:
        """Subclasses return the hooks that they need around this handler's jobs."""
        return []

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop(now=True)
            raise


def _loop_for(
    definitions: list[QueueDefinition], callers: asyncio.AbstractEventLoop | None
) -> AbstractContextManager[asyncio.AbstractEventLoop]:
    """The caller's loop, unless there is none, or handlers could not open their sessions on it."""
    if callers and event_loops.suits_psycopg(callers):
        return nullcontext(callers)
    awaiting = [
        handler
        for each in definitions
        for handler in each.handlers.values()
        if handler.is_async and each.binds.awaits_psycopg
    ]
    if callers and not any(each.takes_context or each.codec.references for each in awaiting):
        return nullcontext(callers)
    return own_event_loop(for_psycopg=bool(awaiting))


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector off all that the process has imported.

    The sessions of jobs in flight live long enough to set off a full collection every few hundred
    jobs, which would take a quarter of the worker's time.
    """
    with ExitStack() as stack:
        # An application that has frozen objects itself is left in charge of that.
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
