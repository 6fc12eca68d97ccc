"""One producer fills the queue by its bulk path."""

from perf import trials
from perf.bench import Bench
from perf.catalogue import CATALOGUE
from perf.workload import Workload

# The queues that write many jobs in one statement, and so may gain from larger transactions.
BULK = [
    each
    for each in CATALOGUE
    if each.system in ("sqla_queue", "pgqueuer", "pgmq", "awa", "procrastinate")
]


def run(bench: Bench) -> None:
    for batch, entries in ((1000, CATALOGUE), (10_000, BULK)):
        load = Workload(bench.jobs(300_000), batch=batch)
        bench.race(f"Enqueue, {batch} jobs a transaction", trials.enqueue, load, entries=entries)
