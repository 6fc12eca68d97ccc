"""Oban for Python, with the pause between its fetches cut from 5 ms to 1 ms."""

from functools import cached_property
from typing import Any

from oban import Oban, schema, worker

from perf.database import dsn
from perf.systems import System, forever
from perf.workload import Handler


@worker(queue="default")
class Noop:
    handler: Handler
    new: Any  # added by the decorator

    async def process(self, job: Any) -> None:
        await self.handler.run_async(**job.args)


class Adapter(System):
    count_waiting = "SELECT count(*) FROM oban_jobs WHERE state = 'available'"
    count_finished = "SELECT count(*) FROM oban_jobs WHERE state = 'completed'"

    @cached_property
    def pool(self) -> Any:
        return self.wait(Oban.create_pool(dsn(self.url)))

    @cached_property
    def client(self) -> Any:
        return Oban(pool=self.pool)

    def install(self) -> None:
        self.wait(schema.install(self.pool))

    def enqueue(self, numbers: range) -> None:
        self.wait(self.client.enqueue_many(map(Noop.new, self.load.payloads(numbers))))

    def work(self, handler: Handler) -> None:
        Noop.handler = handler
        queue = {"limit": self.load.slots, "debounce_interval": 0.001}
        self.wait(Oban(pool=self.pool, queues={"default": queue}).start())
        self.wait(forever())
