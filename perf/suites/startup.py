"""The time to import a queue, and from there to the first handler of a new worker."""

import subprocess
import sys

from sqlalchemy import URL

from perf.bench import Bench
from perf.catalogue import ASYNC, PGQUEUER, SYNC, Entry
from perf.stats import Metrics, timed
from perf.trials import installed
from perf.watched import watched_worker
from perf.workload import Workload

IMPORTS = {
    "sqla_queue": "from sqla_queue import JobMixin, JobQueue, QueueSession",
    "pgqueuer": "from pgqueuer import Queries, QueueManager",
}


def interpret(code: str) -> float:
    return timed(lambda: subprocess.run([sys.executable, "-c", code], check=True))


def trial(url: URL, entry: Entry, load: Workload) -> Metrics:
    with installed(url, entry, load) as system:
        system.enqueue(range(load.jobs))
        with watched_worker(system, entry) as worker:
            worker.wait_until_finished()
            starting = min(worker.times) - worker.imported_at
    importing = interpret(IMPORTS[entry.system]) - interpret("pass")
    return {"import ms": importing * 1000, "start ms": starting * 1000}


def run(bench: Bench) -> None:
    entries, ratios = [SYNC, ASYNC, PGQUEUER], ["import ms", "start ms"]
    bench.race("Import and start-up", trial, Workload(1), entries=entries, ratios=ratios)
