"""The worker's side of being watched by another process."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import psutil

from sqla_queue.base_queue import BaseQueue
from sqla_queue.codec.failures import Failure
from sqla_queue.durations import LONGEST
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.context import JobContext
from sqla_queue.handling.handler import Handler
from sqla_queue.processes import messages
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.services import Services
from sqla_queue.worker.settings import WorkerOptions
from sqla_queue.worker.worker import Worker

_LONGEST_PULSE = 0.25


def pulse_interval(lease: float) -> float:
    return min(_LONGEST_PULSE, lease / 12)


@dataclass(frozen=True)
class Recycling:
    """When a worker process is replaced by a fresh one."""

    jobs: int | None = None
    memory: int | None = None
    """Resident bytes."""


class WatchedWorker(Worker):
    """Sends a pulse for as long as it manages to renew its own leases."""

    def __init__(
        self, queues: Sequence[BaseQueue], options: WorkerOptions, channel: Connection
    ) -> None:
        super().__init__(*queues, **options)
        self._channel = channel
        self._sending = threading.Lock()

    def _on_ready(self, services: Services) -> None:
        self._send(messages.Hello(self.name, self._settings.lease))
        pulses = partial(self._send_pulses, services)
        threading.Thread(target=pulses, name="sqla_queue pulse", daemon=True).start()

    def _on_schemas(self, definition: QueueDefinition, schemas: list[str]) -> None:
        self._send(messages.Serving(id(definition), definition.columns.table.key, schemas))

    def _send_pulses(self, services: Services) -> None:
        last_step = None
        while not self._ended.done():
            if (step := services.leases.stepped_at) != last_step:
                last_step = step
                consumers = services.claimer.active_consumers
                held = [job for consumer in consumers for job in consumer.held.snapshot()]
                self._send(
                    messages.Pulse({job.token for job in held}, {job.schema for job in held})
                )
            self._between_pulses(services)
            time.sleep(pulse_interval(self._settings.lease))

    def _between_pulses(self, services: Services) -> None:
        pass

    def _send(self, message: messages.Report) -> None:
        # Sending fails if the watching process has exited.
        with self._sending, suppress(OSError):
            self._channel.send(message)


class SupervisedWorker(WatchedWorker):
    """A worker that also reports its handlers' deadlines, and retires or stops for a supervisor."""

    def __init__(
        self,
        queues: Sequence[BaseQueue],
        options: WorkerOptions,
        channel: Connection,
        recycling: Recycling,
    ) -> None:
        super().__init__(queues, options, channel)
        self._recycling = recycling
        self._runs = count()
        self._jobs_begun = count(1)
        self._is_retiring = False

    def run(self) -> None:
        threading.Thread(target=self._follow_orders, name="sqla_queue orders", daemon=True).start()
        super().run()
        self._send(messages.Goodbye())

    def _on_signal(self, is_repeated: bool) -> None:
        """Stop gracefully, however often a signal comes.

        A signal to the process group reaches the supervisor too, which says when to stop at once.
        """
        self.stop()

    def _on_lifespan_error(self, error: BaseException) -> None:
        self._send(messages.LifespanFailed(Failure.of(error).message))

    def _follow_orders(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.stop(now=self._channel.recv().now)
        self.stop(now=True)

    def _hooks_for(self, definition: QueueDefinition, handler: Handler) -> list[AroundHook]:
        hooks: list[AroundHook] = []
        if handler.timeout:
            hooks.append(partial(self._reporting, definition.columns.table.key, handler.timeout))
        if self._recycling.jobs:
            hooks.append(self._counting)
        return hooks

    def _reporting(
        self, table: str, timeout: float, context: JobContext[Any]
    ) -> AbstractContextManager[None]:
        run = next(self._runs)
        jobs = [messages.TimedJob(job.key, job.token, job.attempt) for job in context._jobs]

        def report(left: float | None) -> None:
            if left is None:
                self._send(messages.Returned(run))
            else:
                self._send(messages.Began(run, table, context.task, timeout, left, jobs))

        return context._transaction.timeout.watched_by(report)

    @contextmanager
    def _counting(self, context: JobContext[Any]) -> Iterator[None]:
        for _ in context.job_ids:
            if next(self._jobs_begun) == self._recycling.jobs:
                self._retire(f"it has run {self._recycling.jobs} jobs")
        yield

    def _between_pulses(self, services: Services) -> None:
        # A worker runs at least one job, or too low a limit would replace workers for ever.
        if self._recycling.memory and services.claimer.jobs_ended:
            used = psutil.Process().memory_info().rss
            if used > self._recycling.memory:
                self._retire(f"it uses {used >> 20} MB")

    def _retire(self, reason: str) -> None:
        if not (self._is_retiring or self._is_asked_to_stop):
            self._is_retiring = True
            self._send(messages.Retiring(reason))
            # Nobody is waiting for this process to exit, so its jobs get all the time they need.
            self._wind_down(LONGEST)
