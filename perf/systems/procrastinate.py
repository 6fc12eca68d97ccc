"""Procrastinate on its asynchronous psycopg connector."""

from functools import cached_property
from typing import Any

from procrastinate import App, PsycopgConnector

from perf.database import dsn
from perf.systems import System
from perf.workload import Handler


class Adapter(System):
    count_waiting = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'todo'"
    count_finished = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'"
    handler: Handler

    @cached_property
    def app(self) -> Any:
        async def run(n: int, text: str) -> None:
            await self.handler.run_async(n, text)

        async def connect() -> None:
            await app.open_async()

        app = App(connector=PsycopgConnector(conninfo=dsn(self.url), min_size=4, max_size=10))
        app.task(name="noop")(run)
        self.wait(connect())
        return app

    def install(self) -> None:
        self.wait(self.app.schema_manager.apply_schema_async())

    def enqueue(self, numbers: range) -> None:
        self.wait(self.app.tasks["noop"].batch_defer_async(*self.load.payloads(numbers)))

    def work(self, handler: Handler) -> None:
        self.handler = handler
        self.wait(self.app.run_worker_async(concurrency=self.load.slots))
