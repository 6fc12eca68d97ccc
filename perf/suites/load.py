"""A producer and a worker at once, with handlers that wait 1 ms: the rate, and each job's wait."""

from perf import trials
from perf.bench import Bench
from perf.workload import Workload

USUAL = ("sqla_queue", "pgqueuer", "awa", "pgmq")
SECONDS = 4
# Jobs a second that are offered, and how many a transaction enqueues.
LOADS = {500: 1, 5_000: 20, 15_000: 100, 50_000: 100}


def run(bench: Bench) -> None:
    for rate, batch in LOADS.items():
        jobs = bench.jobs_up_to(min(rate * SECONDS, 60_000))
        load = Workload(jobs, batch=batch, rate=rate, sleep=(0.001, 0.001))
        title = f"{rate:,} jobs a second offered, {batch} a transaction"
        bench.race(title, trials.offered, load, usual=USUAL, ratios=["jobs/s", "p50 ms", "p99 ms"])
