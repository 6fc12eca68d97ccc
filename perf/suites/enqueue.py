"""One producer fills the queue by its bulk path."""

from perf import trials
from perf.bench import Bench
from perf.workload import Workload


def run(bench: Bench) -> None:
    for batch in (1000, 10_000):
        load = Workload(bench.jobs(100_000), batch=batch)
        bench.race(f"Enqueue, {batch} jobs a transaction", trials.enqueue, load)
