"""A worker's life: starting its services, and stopping them in order."""

import asyncio
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Protocol, Self, Unpack

from sqla_queue.binds import HandlerSessions
from sqla_queue.errors import DefinitionError
from sqla_queue.handling.runner import Runner
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.executors import LoopExecutor, own_event_loop
from sqla_queue.worker.leases import Leases
from sqla_queue.worker.listener import Listener
from sqla_queue.worker.service import Service, logger
from sqla_queue.worker.settings import WorkerOptions, WorkerSettings
from sqla_queue.worker.upkeep import Upkeep

_CLEAN_UP_PATIENCE = 1.0


class Workable(Protocol):
    @property
    def definition(self) -> QueueDefinition: ...


class Worker:
    """Works the jobs of one or more queues. It runs once.

    `with` and `async with` run it in the background, and `run()` in the foreground. Under
    `async with`, async handlers run on the caller's event loop.
    """

    def __init__(self, *sources: Workable, **options: Unpack[WorkerOptions]) -> None:
        self.settings = WorkerSettings.of(options)
        self._definitions = list(dict.fromkeys(queue.definition for queue in sources))
        for definition in self._definitions:
            if not definition.handlers:
                raise DefinitionError(
                    f"The queue of {definition.columns.mapper.class_.__name__} has no handlers. "
                    "Import the modules that define them before starting a worker"
                )
        self._claimer = Claimer(self._definitions, self.settings)
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._has_launched = False

    def run(self) -> None:
        """Work until stopped. SIGTERM and SIGINT stop it gracefully, and a second time at once."""
        with self._stopping_on_signals():
            self._launch(None)
            self._ended.result()

    def stop(self, *, now: bool = False) -> None:
        """Ask it to stop, without waiting. With `now`, running jobs are handed back at once."""
        self._claimer.wind_down(0 if now else self.settings.grace)

    def __enter__(self) -> Self:
        self._launch(None)
        with self._stopping_on_error():
            self._started.result()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type or not self.settings.burst:
            self.stop()
        with self._stopping_on_error():
            self._ended.result()

    async def __aenter__(self) -> Self:
        self._launch(asyncio.get_running_loop())
        with self._stopping_on_error():
            await asyncio.shield(asyncio.wrap_future(self._started))
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type or not self.settings.burst:
            self.stop()
        with self._stopping_on_error():
            await asyncio.shield(asyncio.wrap_future(self._ended))

    def _launch(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if self._has_launched:
            raise RuntimeError("A worker runs only once: make another with jobs.worker()")
        self._has_launched = True
        main = partial(copy_context().run, self._main, loop)
        threading.Thread(target=main, name="sqla_queue worker", daemon=True).start()

    def _main(self, loop: asyncio.AbstractEventLoop | None) -> None:
        try:
            self._work(loop)
        except BaseException as error:
            self._ended.set_exception(error)
            if not self._started.done():
                self._started.set_exception(error)
        else:
            self._ended.set_result(None)

    def _work(self, loop: asyncio.AbstractEventLoop | None) -> None:
        claimer, settings = self._claimer, self.settings
        upkeep, leases = Upkeep(claimer, settings), Leases(claimer, settings.lease)
        listeners = [
            Listener(
                engine,
                [feed for feed in claimer.feeds if feed.definition.binds.engine is engine],
                claimer,
                leases,
            )
            for engine in claimer.links
        ]
        with ExitStack() as stack:
            stack.enter_context(_running([upkeep, leases, *listeners]))
            self._prepare_handlers(stack, upkeep, loop)
            with _running([claimer]):
                logger.info("Worker %s started with %d slots", settings.name, settings.concurrency)
                self._started.set_result(None)
                services = [claimer, upkeep, leases, *listeners]
                ended, _ = wait([each.ended for each in services], return_when=FIRST_COMPLETED)
                self.stop()
                claimer.ended.result()
                ended.pop().result()
        logger.info("Worker %s stopped after %d jobs", settings.name, claimer.jobs_ended)

    def _prepare_handlers(
        self, stack: ExitStack, upkeep: Upkeep, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        claimer, shares_event_loop = self._claimer, loop is not None
        stack.callback(claimer.threads.close)
        all_sessions = []
        for feed in claimer.feeds:
            definition = feed.definition
            sessions = HandlerSessions(
                definition.binds, upkeep.search_paths[feed], shares_event_loop=shares_event_loop
            )
            stack.callback(sessions.dispose)
            all_sessions.append(sessions)
            kinds = {handler.is_async for handler in definition.handlers.values()}
            factories = {is_async: sessions.factory(is_async=is_async) for is_async in kinds}
            claimer.runners[feed] = {
                name: Runner(
                    definition.columns,
                    handler,
                    definition.around,
                    factories[handler.is_async],
                    on_enqueue=feed.hint,
                )
                for name, handler in definition.handlers.items()
            }
        if any(h.is_async for each in self._definitions for h in each.handlers.values()):
            used_loop = loop or stack.enter_context(own_event_loop())
            claimer.tasks = LoopExecutor(used_loop, claimer.run_ended)
            stack.callback(_close_on, used_loop, claimer.tasks, all_sessions)

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop(now=True)
            raise

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        received: list[int] = []

        def on_signal(number: int, _: object) -> None:
            self.stop(now=bool(received))
            received.append(number)

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    stack.callback(signal.signal, number, signal.signal(number, on_signal))
            yield


@contextmanager
def _running(services: Sequence[Service]) -> Iterator[None]:
    with ExitStack() as stack:
        for service in services:
            service.start()
            stack.callback(service.stop)
        yield


def _close_on(
    loop: asyncio.AbstractEventLoop, tasks: LoopExecutor, sessions: list[HandlerSessions]
) -> None:
    async def close() -> None:
        await tasks.close(_CLEAN_UP_PATIENCE)
        for each in sessions:
            await each.dispose_async()

    if not loop.is_closed():  # and it may be blocked by a handler, so the wait is bounded
        wait([asyncio.run_coroutine_threadsafe(close(), loop)], timeout=3 * _CLEAN_UP_PATIENCE)
