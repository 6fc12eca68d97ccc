"""The jobs in a trial, and the handler that every system runs for them."""

import asyncio
import mmap
import random
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workload:
    jobs: int
    slots: int = 100  # the most jobs in flight
    batch: int = 10_000  # jobs in each enqueuing transaction
    producers: int = 1
    interval: float = 0  # mean seconds between a producer's transactions
    rate: float = 0  # jobs a second that each producer offers, by a timetable
    text_bytes: int = 16
    queues: int = 1
    priorities: int = 1
    fail_every: int = 0  # one job in this many fails once, and is retried at once
    sleep: tuple[float, float] | None = None  # shortest and longest handler, in seconds
    writes_row: bool = False  # the handler writes a row in the transaction that completes it
    round_trip: float = 0  # seconds of network delay between the worker and PostgreSQL
    steps: int = 1  # in a workflow, each step calls the handler

    @property
    def calls(self) -> int:
        """How often the handler has to run."""
        return self.jobs * self.steps

    def calls_of(self, job: int) -> range:
        """The numbers that the job's steps call the handler with."""
        return range(job * self.steps, (job + 1) * self.steps)

    @property
    def needs(self) -> frozenset[str]:
        """What a system's adapter must support beyond the basics."""
        wanted = {
            "queues": self.queues > 1,
            "priorities": self.priorities > 1,
            "retries": self.fail_every,
            "rows": self.writes_row,
            "delay": self.round_trip,
        }
        return frozenset(need for need, value in wanted.items() if value)

    @cached_property
    def text(self) -> str:
        """Random, so that compression can't make a large payload small."""
        return random.Random(0).randbytes(self.text_bytes // 2).hex()

    @cached_property
    def queue_names(self) -> list[str]:
        return ["default", *(f"queue{number}" for number in range(1, self.queues))]

    def payloads(self, numbers: range) -> list[dict[str, Any]]:
        text = self.text
        return [{"n": n, "text": text} for n in numbers]

    def batches(self, first: int = 0) -> list[range]:
        """The job numbers in each transaction of the producer that starts at `first`."""
        own = range(first, self.jobs, self.producers)
        return [own[start : start + self.batch] for start in range(0, len(own), self.batch)]


class PlannedFailure(Exception):
    pass


class Handler:
    """Notes when each job ran, in a memory-mapped file that the trial's process reads too."""

    def __init__(self, load: Workload, path: Path) -> None:
        self.path = path
        self._load = load
        self._failed: set[int] = set()
        with path.open("r+b") as file:
            self.times = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        max(self.times)  # page it all in now, so that the worker's memory doesn't seem to grow

    @classmethod
    def create(cls, load: Workload, path: Path) -> "Handler":
        path.write_bytes(bytes(8 * load.calls))
        return cls(load, path)

    def run(self, n: int, text: str) -> None:
        self._start(n)
        if self._load.sleep:
            time.sleep(random.uniform(*self._load.sleep))

    async def run_async(self, n: int, text: str) -> None:
        self._start(n)
        if self._load.sleep:
            await asyncio.sleep(random.uniform(*self._load.sleep))

    def _start(self, n: int) -> None:
        every = self._load.fail_every
        if every and n % every == 0 and n not in self._failed:
            self._failed.add(n)
            raise PlannedFailure
        self.times[n] = time.monotonic()
