"""A worker's life: starting its services, and stopping them in order."""

import asyncio
import gc
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Self, Unpack

from sqlalchemy import Engine, create_engine

from sqla_queue.connections import tracking
from sqla_queue.connections.retrying import brief, is_transient
from sqla_queue.db.sessions import engine_for, sync_session
from sqla_queue.errors import DefinitionError
from sqla_queue.handling.environment import Activity
from sqla_queue.handling.handler import Handler
from sqla_queue.handling.runner import AroundHook, Runner
from sqla_queue.handling.sessions import HandlerSessions
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.committer import Committer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.coordinator import Coordinator
from sqla_queue.worker.definition import Workable, definition_of
from sqla_queue.worker.executors import LoopExecutor, own_event_loop
from sqla_queue.worker.health import Health, Vitals
from sqla_queue.worker.leases import Leases
from sqla_queue.worker.listener import Listener
from sqla_queue.worker.maintenance import Maintenance
from sqla_queue.worker.service import Service, logger
from sqla_queue.worker.settings import WorkerOptions, WorkerSettings
from sqla_queue.worker.signals import stopping_on_signals

_CLEAN_UP_TIMEOUT = 1.0


class Worker:
    """Works the jobs of one or more queues. It runs once.

    `with` and `async with` run it in the background, and `run()` in the foreground. Under
    `async with`, async handlers run on the caller's event loop.
    """

    def __init__(self, *sources: Workable, **options: Unpack[WorkerOptions]) -> None:
        self._options = options
        self._definitions = list(dict.fromkeys(definition_of(queue) for queue in sources))
        for definition in self._definitions:
            if not definition.handlers:
                raise DefinitionError(
                    f"The queue of {definition.columns.mapper.class_.__name__} has no handlers. "
                    "Import the modules that define them before starting a worker"
                )
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._has_launched = self._is_working = self._is_asked_to_stop = False
        self._assemble()

    def _assemble(self) -> None:
        self._pid = os.getpid()
        self._settings = settings = WorkerSettings.of(self._options)
        for_handlers = copy_context()
        for_handlers.run(tracking.in_worker.set, True)
        self._claimer = claimer = for_handlers.run(Claimer, self._definitions, settings)
        self._activity = Activity()
        self._vitals = Vitals(settings.concurrency, self._activity)
        self._leases = Leases(claimer, settings.lease)
        self._coordinator = Coordinator(
            claimer, settings, self._activity, self._vitals.problems, self._let_caller_continue
        )

    @property
    def name(self) -> str:
        """What `claimed_by` and `workers()` show."""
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
        """Ask it to stop, without waiting. With `now`, running jobs are handed back at once."""
        self._wind_down(0 if now else self._settings.grace)

    def _wind_down(self, grace: float) -> None:
        self._claimer.wind_down(grace)
        self._is_asked_to_stop = True
        if not self._is_working:  # it may be waiting for the server
            self._coordinator.ask_to_stop()

    def health(self) -> Health:
        """True while it makes progress, or else with `.problems`. It does no I/O."""
        if self._ended.done():
            error = self._ended.exception()
            return Health([f"it has failed: {brief(error)}" if error else "it has stopped"])
        if not self._is_working:
            trouble = self._coordinator.trouble
            return Health([f"it cannot connect: {trouble}" if trouble else "it has not started"])
        return Health(self._vitals.problems())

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
        if self._pid != os.getpid():  # made before a fork, so its name is the parent's
            self._assemble()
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
        """An application's start-up doesn't wait for a server that is down."""
        if not self._started.done():
            self._started.set_result(None)

    def _work(self, loop: asyncio.AbstractEventLoop | None) -> None:
        claimer, coordinator, settings = self._claimer, self._coordinator, self._settings
        with ExitStack() as stack:
            try:
                stack.enter_context(_running([coordinator]))
            except Exception as error:
                if self._is_asked_to_stop and is_transient(error):
                    return
                raise
            self._is_working = True
            listeners = self._listeners()
            _make_siblings([claimer, claimer.completer, self._leases, coordinator, *listeners])
            others = [self._leases, *listeners, Maintenance(self._definitions)]
            stack.enter_context(_running(others))
            others += self._prepare_handlers(stack, loop)
            self._on_ready()
            with _running([claimer]):
                self._vitals.services = [claimer, self._leases, coordinator]
                logger.info(
                    "Worker %s started with concurrency %d", self.name, settings.concurrency
                )
                self._let_caller_continue()
                services = [claimer, claimer.completer, coordinator, *others]
                ended, _ = wait([each.ended for each in services], return_when=FIRST_COMPLETED)
                self.stop()
                claimer.ended.result()
                for each in ended:
                    each.result()
        logger.info("Worker %s has stopped. Jobs run: %d", self.name, claimer.jobs_ended)

    def _on_ready(self) -> None:
        """For subclasses. It is about to make its first claim."""

    def _on_signal(self, is_repeated: bool) -> None:
        self.stop(now=is_repeated)

    def _listeners(self) -> list[Listener]:
        consumers_of: dict[Engine, list[Consumer]] = {}
        direct = create_engine(url) if (url := self._settings.listen_url) else None
        for consumer in self._claimer.consumers:
            consumers_of.setdefault(direct or consumer.definition.binds.engine, []).append(consumer)
        return [Listener(*each, self._claimer, self._leases) for each in consumers_of.items()]

    def _hooks(self, consumer: Consumer, handler: Handler) -> list[AroundHook]:
        """The worker's own hooks. Most handlers get none, which keeps them on the fast path."""
        return [self._vitals.timing] if handler.timeout else []

    def _prepare_handlers(
        self, stack: ExitStack, loop: asyncio.AbstractEventLoop | None
    ) -> list[Committer]:
        claimer, coordinator = self._claimer, self._coordinator
        used_engines: dict[Engine, set[Engine]] = {engine: set() for engine in claimer.databases}
        stack.callback(claimer.threads.close)
        all_sessions, committers = [], claimer.committers
        for consumer in claimer.consumers:
            definition = consumer.definition
            sessions = HandlerSessions(definition.binds)
            stack.callback(sessions.dispose)
            all_sessions.append(sessions)
            kinds = {handler.is_async for handler in definition.handlers.values()}
            environments = {}
            for is_async in kinds:
                open_session = sessions.factory(is_async=is_async)
                used = engine_for(sync_session(open_session()), definition.columns)
                used_engines[definition.binds.engine].add(used)
                committers.append(Committer(definition.columns, used))
                environments[is_async] = replace(
                    definition.environment(open_session, is_async=is_async),
                    activity=self._activity,
                    sharing=committers[-1].sharing,
                    on_enqueue=consumer.hint,
                )
            claimer.runners[consumer] = {
                name: Runner(
                    handler,
                    [*self._hooks(consumer, handler), *definition.around],
                    environments[handler.is_async],
                )
                for name, handler in definition.handlers.items()
            }
        for engine, engines in used_engines.items():
            for each in engines:
                tracking.track(each)
            coordinator.stall_watches[engine].dialects = {
                each.dialect for each in (engine, *engines)
            }
            # What ended the claimer's connection has most likely ended the handlers' too.
            claimer.databases[engine].on_reconnect = partial(_expire_pools, engines)
        stack.enter_context(_running(committers))
        if any(h.is_async for each in self._definitions for h in each.handlers.values()):
            self._vitals.loop = used_loop = loop or stack.enter_context(own_event_loop())
            claimer.tasks = LoopExecutor(used_loop, claimer.run_ended)
            stack.callback(_close_on, used_loop, claimer.tasks, all_sessions)
        return committers

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop(now=True)
            raise


@contextmanager
def _running(services: Sequence[Service]) -> Iterator[None]:
    with ExitStack() as stack:
        for service in services:
            service.start()
            stack.callback(service.stop)
        for service in services:  # so that they all stop at the same time
            stack.callback(service.ask_to_stop)
        yield


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector off all that the process has imported.

    The sessions of jobs in flight live long enough to set off a full collection every few hundred
    jobs, which would take a quarter of the worker's time.
    """
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # or else the application sees to this itself
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


def _make_siblings(services: Sequence[Service]) -> None:
    for service in services:
        for engine, database in service.databases.items():
            database.siblings = [
                each.databases[engine] for each in services if engine in each.databases
            ]


def _expire_pools(engines: set[Engine]) -> None:
    for engine in engines:
        tracking.expire_pool(engine)


def _close_on(
    loop: asyncio.AbstractEventLoop, tasks: LoopExecutor, sessions: list[HandlerSessions]
) -> None:
    async def close() -> None:
        await tasks.close(_CLEAN_UP_TIMEOUT)
        for each in sessions:
            await each.dispose_async()

    if not loop.is_closed():  # and it may be blocked by a handler, so the wait is bounded
        wait([asyncio.run_coroutine_threadsafe(close(), loop)], timeout=3 * _CLEAN_UP_TIMEOUT)
