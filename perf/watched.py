"""One worker process, watched from outside until its jobs are finished."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sqlalchemy import URL

from perf import database, proxies
from perf.catalogue import Entry
from perf.process import Child, spawn
from perf.stats import check_count
from perf.systems import System
from perf.workload import Handler, Workload

POLL_SECONDS = 0.005


@dataclass
class WatchedWorker:
    system: System
    child: Child[None]
    folder: Path
    times: "memoryview[float]"  # when each job's handler started, or 0
    memory: dict[float, float] = field(default_factory=dict)  # resident MB by time

    @property
    def imported_at(self) -> float:
        return float((self.folder / "imported").read_text())

    def wait_for_job(self, n: int) -> None:
        while not self.times[n]:
            self._pause()

    def wait_until_finished(self) -> float:
        """The time at which the server first shows every job as finished."""
        # Querying during the run would slow it, so watch the handlers until all have been called.
        for n, started in enumerate(self.times):
            if not started:
                self.wait_for_job(n)
        while True:
            now = self._sample_memory()
            if self.system.finished() >= self.system.load.jobs:
                return now
            self._pause()

    def _pause(self) -> None:
        self.child.check_running()
        self._sample_memory()
        time.sleep(POLL_SECONDS)

    def _sample_memory(self) -> float:
        now = time.monotonic()
        self.memory[now] = self.child.process.memory_info().rss / 1e6
        return now


@contextmanager
def watched_worker(system: System, entry: Entry) -> Iterator[WatchedWorker]:
    """Run a worker for the block. Then kill it, and check that every job stays finished."""
    load, url = system.load, system.url
    with ExitStack() as stack:
        if entry.pooled:
            url = stack.enter_context(proxies.pgbouncer(url))
        if load.round_trip:
            url = stack.enter_context(proxies.delayed(url, load.round_trip))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        handler = Handler.create(load, folder / "times")
        child = stack.enter_context(spawn(partial(_work, url, entry, load, folder)))
        yield WatchedWorker(system, child, folder, handler.times)
    check_count("finished jobs", system.verify(), load.jobs)
    if load.writes_row:
        for rows in ("count(*)", "count(DISTINCT n) FILTER (WHERE copies = 1)"):
            found = database.scalar(system.url, f"SELECT {rows} FROM {system.receipts}")
            check_count("rows from the handlers", found, load.calls)


def _work(url: URL, entry: Entry, load: Workload, folder: Path) -> None:
    adapter, handler = entry.adapter, Handler(load, folder / "times")
    (folder / "imported").write_text(str(time.monotonic()))
    adapter(url, load, **entry.options).work(handler)
