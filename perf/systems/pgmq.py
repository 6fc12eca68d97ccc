"""pgmq through its asyncpg client. It has no worker, so this one reads and archives in batches."""

import asyncio
from functools import cached_property
from typing import Any

import asyncpg
from pgmq.async_queue import PGMQueue
from pgmq.install import install_pgmq_from_sql

from perf.database import connect, dsn
from perf.systems import System
from perf.workload import Handler

QUEUE = "jobs"


async def leave_as_is(connection: asyncpg.Connection) -> None:
    pass


class Adapter(System):
    count_waiting = f"SELECT count(*) FROM pgmq.q_{QUEUE}"
    count_finished = f"SELECT count(*) FROM pgmq.a_{QUEUE}"

    @cached_property
    def client(self) -> Any:
        async def pool() -> asyncpg.Pool:
            return await asyncpg.create_pool(dsn(self.url), min_size=2, reset=leave_as_is)

        return PGMQueue(pool=self.wait(pool()), init_extension=False)

    def install(self) -> None:
        with connect(self.url) as connection:
            install_pgmq_from_sql(conn=connection)
        self.wait(self.client.create_queue(QUEUE))

    def enqueue(self, numbers: range) -> None:
        self.wait(self.client.send_batch(QUEUE, self.load.payloads(numbers)))

    def work(self, handler: Handler) -> None:
        self.wait(_Worker(self.client, handler, self.load.slots).run())


class _Worker:
    """Refills its free slots on one connection, while another archives what has been handled."""

    def __init__(self, client: Any, handler: Handler, slots: int) -> None:
        self._client, self._handler, self._free = client, handler, slots
        self._handled: list[int] = []
        self._has_room, self._has_handled = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._archive())
            while True:
                self._has_room.clear()
                if not self._free:
                    await self._has_room.wait()
                read = self._client.read_with_poll(QUEUE, qty=self._free, poll_interval_ms=1)
                for message in await read:
                    self._free -= 1
                    tasks.create_task(self._handle(message))

    async def _handle(self, message: Any) -> None:
        await self._handler.run_async(**message.message)
        self._handled.append(message.msg_id)
        self._free += 1
        self._has_room.set()
        self._has_handled.set()

    async def _archive(self) -> None:
        while await self._has_handled.wait():
            self._has_handled.clear()
            ids, self._handled = self._handled, []
            await self._client.archive_batch(QUEUE, ids)
