"""awa on its queue storage, filled by COPY."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

from awa import AsyncClient

from perf.database import dsn
from perf.systems import System, forever
from perf.workload import Handler


@dataclass
class Noop:
    n: int
    text: str


class Adapter(System):
    count_waiting = "SELECT count(*) FROM awa.jobs WHERE state = 'available'"
    # The two tables behind awa.terminal_jobs. Without statistics, that view can take minutes.
    count_finished = """
        SELECT (SELECT count(*) FROM awa.done_entries WHERE state = 'completed')
            + (SELECT coalesce(sum(cardinality(job_ids)), 0) FROM awa.receipt_completion_batches)
    """

    @cached_property
    def client(self) -> Any:
        # Its driver wants a host before the path, even when that is a socket's folder.
        host = self.url.host or quote(str(self.url.query["host"]), safe="")
        return AsyncClient(dsn(self.url.set(host=host)), max_connections=20)

    def install(self) -> None:
        self.wait(self.client.migrate())
        self.wait(self.client.install_queue_storage())

    def enqueue(self, numbers: range) -> None:
        jobs = [Noop(n, self.load.text) for n in numbers]
        if len(jobs) == 1:
            self.wait(self.client.insert(jobs[0]))
        else:
            self.wait(self.client.enqueue_many_copy(jobs))

    def work(self, handler: Handler) -> None:
        async def run(job: Any) -> None:
            await handler.run_async(job.args.n, job.args.text)

        async def serve() -> None:
            self.client.task(Noop)(run)
            # Without a deadline for each attempt, it writes one row for a whole claim.
            queue = {"name": "default", "max_workers": self.load.slots, "deadline_duration_ms": 0}
            # Its finished jobs would otherwise be pruned before they can be counted.
            await self.client.start(
                [queue], poll_interval_ms=25, queue_storage_queue_rotate_interval_ms=3_600_000
            )
            await forever()

        self.wait(serve())
