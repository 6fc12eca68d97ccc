"""This library, through its public API and with its default settings."""

import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, create_engine
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from perf.app import Job
from perf.receipts import Base
from perf.systems import System, forever
from perf.workload import Handler, Workload
from sqla_queue import AsyncQueueSession, JobQueue, QueueSession, RowQueue


class Adapter(System):
    count_waiting = "SELECT count(*) FROM jobs WHERE status = 'pending'"
    count_finished = "SELECT count(*) FROM jobs_history WHERE status = 'done'"
    handler: Handler

    def __init__(
        self,
        url: URL,
        load: Workload,
        asynchronous: bool = False,
        driver: str = "psycopg",
        command: bool = False,
        **engine_options: Any,
    ) -> None:
        super().__init__(url, load)
        self.asynchronous = asynchronous
        self.command = command
        self.concurrency = load.slots
        url = url.set(drivername=f"postgresql+{driver}")
        if asynchronous:
            async_engine = create_async_engine(url, **engine_options)
            self.async_sessions = async_sessionmaker(async_engine, class_=AsyncQueueSession)
        else:
            engine = create_engine(url, **engine_options)
            self.sessions = sessionmaker(engine, class_=QueueSession)
        self.engine = async_engine if asynchronous else engine
        self.jobs = JobQueue(Job, self.engine)
        self.queue: JobQueue | RowQueue[Any] = self.jobs

        def run(n: int, text: str) -> None:
            self.handler.run(n, text)

        async def run_async(n: int, text: str) -> None:
            await self.handler.run_async(n, text)

        functions: list[Callable[..., Any]] = [run, run_async]
        # A route is a queue and a priority; job n takes route n modulo their number.
        self.routes: list[Any] = [
            self.jobs.task(
                name=f"task{route}",
                queue=load.queue_names[route % load.queues],
                priority=route % load.priorities,
                backoff=0,
            )(functions[asynchronous])
            for route in range(math.lcm(load.queues, load.priorities))
        ]

    def install(self) -> None:
        Base.metadata.create_all(create_engine(self.url))

    def enqueue(self, numbers: range) -> None:
        if self.asynchronous:
            self.wait(self._enqueue_async(numbers))
            return
        with self.sessions.begin() as session:
            for task, payloads in self._routed(numbers):
                if len(payloads) == 1:
                    session.enqueue(task, **payloads[0])
                else:
                    session.enqueue_many(task, payloads)

    def work(self, handler: Handler) -> None:
        self.handler = handler
        if self.command:
            self._become_command()
        elif self.asynchronous:
            self.wait(self._work_async())
        else:
            self.queue.worker(concurrency=self.concurrency).run()

    def _become_command(self) -> None:
        trial = self.handler.path.with_name("trial")
        trial.write_bytes(pickle.dumps((self.url, self.load, self.handler.path)))
        program = str(Path(sys.executable).with_name("sqla-queue"))
        arguments = ["worker", "perf.served:jobs", "--concurrency", str(self.concurrency)]
        os.execve(program, [program, *arguments], {**os.environ, "PERF_TRIAL": str(trial)})

    async def _enqueue_async(self, numbers: range) -> None:
        async with self.async_sessions.begin() as session:
            for task, payloads in self._routed(numbers):
                if len(payloads) == 1:
                    session.enqueue(task, **payloads[0])
                else:
                    await session.enqueue_many(task, payloads)

    async def _work_async(self) -> None:
        async with self.queue.worker(concurrency=self.concurrency):
            await forever()

    def _routed(self, numbers: range) -> Iterator[tuple[Any, list[dict[str, Any]]]]:
        count = len(self.routes)
        for offset, first in enumerate(numbers[:count]):
            yield self.routes[first % count], self.load.payloads(numbers[offset::count])
