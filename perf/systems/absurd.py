"""Absurd: workflows of steps, on several workers in one process, each with its own connection."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import psycopg
from absurd_sdk import Absurd, AsyncAbsurd
from absurdctl import BUNDLED_SCHEMA_SQL
from sqlalchemy import URL, create_engine

from perf import database
from perf.receipts import INSERT, Base
from perf.systems import System
from perf.workload import Handler, Workload

POLL_SECONDS = 0.01


class Adapter(System):
    count_waiting = "SELECT count(*) FROM absurd.t_default WHERE state = 'pending'"
    count_finished = "SELECT count(*) FROM absurd.t_default WHERE state = 'completed'"

    def __init__(
        self, url: URL, load: Workload, workers: int, batch: int, asynchronous: bool = False
    ) -> None:
        super().__init__(url, load)
        self.workers = workers
        self.asynchronous = asynchronous
        self.options = {"batch_size": batch, "poll_interval": POLL_SECONDS}

    def install(self) -> None:
        Base.metadata.create_all(create_engine(self.url))
        with database.connect(self.url) as connection:
            connection.execute(BUNDLED_SCHEMA_SQL)
            Absurd(connection).create_queue()

    def enqueue(self, numbers: range) -> None:
        with database.connect(self.url) as connection, connection.transaction():
            app = Absurd(connection)
            for payload in self.load.payloads(numbers):
                app.spawn("workflow", payload, queue="default")

    def work(self, handler: Handler) -> None:
        if self.asynchronous:
            workers = (self._work_async(handler) for _ in range(self.workers))
            self.wait(asyncio.wait(map(self._runner.get_loop().create_task, workers)))
        else:
            list(ThreadPoolExecutor(self.workers).map(self._work, [handler] * self.workers))

    def _work(self, handler: Handler) -> None:
        connection, load = database.connect(self.url), self.load

        def step(n: int, text: str) -> None:
            handler.run(n, text)
            if load.writes_row:
                connection.execute(INSERT, (n, text))

        def workflow(payload: dict[str, Any], ctx: Any) -> None:
            for index, n in enumerate(load.calls_of(payload["n"])):
                # A row commits together with its step's checkpoint.
                with connection.transaction() if load.writes_row else nullcontext():
                    ctx.step(f"step {index}", partial(step, n, payload["text"]))

        app = Absurd(connection)
        app.register_task("workflow")(workflow)
        app.start_worker(**self.options)

    async def _work_async(self, handler: Handler) -> None:
        connection = await psycopg.AsyncConnection.connect(database.dsn(self.url), autocommit=True)
        load = self.load

        async def step(n: int, text: str) -> None:
            await handler.run_async(n, text)
            if load.writes_row:
                await connection.execute(INSERT, (n, text))

        async def workflow(payload: dict[str, Any], ctx: Any) -> None:
            for index, n in enumerate(load.calls_of(payload["n"])):
                async with connection.transaction() if load.writes_row else nullcontext():
                    await ctx.step(f"step {index}", partial(step, n, payload["text"]))

        app = AsyncAbsurd(connection)
        app.register_task("workflow")(workflow)
        await app.start_worker(**self.options)
