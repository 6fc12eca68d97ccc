"""The services of one worker: how they are put together, started, and stopped in order."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack, contextmanager
from contextvars import Context

from sqlalchemy import Engine, create_engine

from sqla_queue.connections.retrying import is_transient
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.environment import ConnectionUse
from sqla_queue.handling.handler import Handler
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.coordinator import Coordinator
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.handlers import Handlers, HooksFor
from sqla_queue.worker.health import Vitals
from sqla_queue.worker.leases import Leases
from sqla_queue.worker.listener import Listener
from sqla_queue.worker.maintenance import Maintenance
from sqla_queue.worker.service import Service, Siblings, logger
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.tenants.roster import OnSchemas, Roster

NOT_STARTED = "it has not started"

_CLEAN_UP_TIMEOUT = 1.0


class Services:
    """Every service is made here, after those that it needs. None starts before `run()`."""

    def __init__(
        self,
        definitions: Sequence[QueueDefinition],
        settings: WorkerSettings,
        *,
        hooks_for: HooksFor,
        variables: Context,
        loop: asyncio.AbstractEventLoop | None,
        on_unreachable: Callable[[], None],
        on_schemas: OnSchemas,
    ) -> None:
        self._settings = settings
        self._other_hooks_for = hooks_for
        self._has_connected = self._is_claiming = self._is_winding_down = False
        connection_use, siblings = ConnectionUse(), Siblings()
        self._vitals = Vitals(settings.concurrency, connection_use, loop)
        self._handlers = Handlers(definitions, connection_use, self._hooks_for, variables, loop)
        self.claimer = Claimer(definitions, settings, self._handlers, siblings)
        self.leases = Leases(self.claimer, settings.lease, siblings)
        self._coordinator = Coordinator(
            self.claimer,
            settings,
            self._handlers,
            siblings,
            self._vital_problems,
            on_unreachable,
            on_schemas,
        )
        self._listeners = self._make_listeners(siblings)
        self._maintenance = Maintenance(definitions, self.claimer.rotas)

    def run(
        self,
        *,
        on_ready: Callable[[], None],
        on_started: Callable[[], None],
        on_ending: Callable[[], None],
    ) -> None:
        """Work until a service ends, then stop them all, in the reverse order of their start.

        `on_ready` is called just before the claimer starts, and `on_started` just after.
        `on_ending` is called when the first service has ended, and must wind the claimer down.
        """
        claimer, handlers, settings = self.claimer, self._handlers, self._settings
        with ExitStack() as stack:
            try:
                # The coordinator's start waits for the server and checks the schema.
                stack.enter_context(_running([self._coordinator]))
            except Exception as error:
                if self._is_winding_down and is_transient(error):
                    return
                raise
            self._has_connected = True
            others: list[Service] = [self.leases, *self._listeners, self._maintenance]
            stack.enter_context(_running(others))
            stack.callback(claimer.threads.close)
            stack.callback(handlers.dispose)
            stack.enter_context(_running(handlers.committers))
            stack.callback(self._close_async_handlers)
            on_ready()
            with _running([claimer]):
                self._is_claiming = True
                logger.info(
                    "Worker %s started with concurrency %d", settings.name, settings.concurrency
                )
                on_started()
                every = [
                    claimer,
                    claimer.completer,
                    claimer.sweeper,
                    self._coordinator,
                    *others,
                    *handlers.committers,
                ]
                ended, _ = wait([each.ended for each in every], return_when=FIRST_COMPLETED)
                on_ending()
                claimer.ended.result()
                for each in ended:
                    each.result()
        logger.info("Worker %s has stopped. Jobs run: %d", settings.name, claimer.jobs_ended)

    def wind_down(self, hand_back_at: float) -> None:
        """Claim no more, and hand back the jobs that still run at this monotonic time."""
        self.claimer.wind_down(hand_back_at)
        self._is_winding_down = True
        if not self._has_connected:  # the coordinator may be waiting for the server
            self._coordinator.ask_to_stop()

    def problems(self) -> list[str]:
        if self._has_connected:
            return self._vital_problems()
        trouble = self._coordinator.trouble
        return [f"it cannot connect: {trouble}" if trouble else NOT_STARTED]

    def skipped(self) -> dict[str, str]:
        return {
            name: why for each in self._coordinator.rosters for name, why in each.skipped.items()
        }

    def _vital_problems(self) -> list[str]:
        # A service that has yet to start has taken no step, which must not count as being stuck.
        started = [self.claimer, self.leases, self._coordinator] if self._is_claiming else []
        return self._vitals.problems(started)

    def _hooks_for(self, definition: QueueDefinition, handler: Handler) -> list[AroundHook]:
        """A hook takes a handler off the runner's fast path, so most handlers get none."""
        timing: list[AroundHook] = [self._vitals.timing] if handler.timeout else []
        return timing + self._other_hooks_for(definition, handler)

    def _make_listeners(self, siblings: Siblings) -> list[Listener]:
        consumers_of: dict[Engine, list[Consumer | Roster]] = {}
        direct = create_engine(url) if (url := self._settings.listen_url) else None
        served: list[Consumer | Roster] = [*self.claimer.consumers, *self._coordinator.rosters]
        for consumer in served:
            consumers_of.setdefault(direct or consumer.definition.binds.engine, []).append(consumer)
        return [
            Listener(engine, consumers, self.claimer, self.leases, siblings)
            for engine, consumers in consumers_of.items()
        ]

    def _close_async_handlers(self) -> None:
        loop, tasks = self._handlers.loop, self.claimer.tasks
        if loop is None or tasks is None or loop.is_closed():
            return

        async def close() -> None:
            await tasks.close(_CLEAN_UP_TIMEOUT)
            await self._handlers.dispose_async()

        # A handler may be blocking the loop, so this wait has a limit.
        wait([asyncio.run_coroutine_threadsafe(close(), loop)], timeout=3 * _CLEAN_UP_TIMEOUT)


@contextmanager
def _running(services: Sequence[Service]) -> Iterator[None]:
    with ExitStack() as stack:
        for service in services:
            service.start()
            stack.callback(service.stop)
        # Callbacks run last first, so every service is asked to stop before any is waited for.
        for service in services:
            stack.callback(service.ask_to_stop)
        yield
