"""A worker's memory over a million jobs."""

from perf import trials
from perf.bench import Bench
from perf.workload import Workload


def run(bench: Bench) -> None:
    load = Workload(bench.jobs(1_000_000), slots=1000)
    bench.race("A long run", trials.drain, load, usual=["sqla_queue"], ratios=["peak MB"])
