"""Handlers that write a row in the transaction that completes their job, against BeanQueue."""

from dataclasses import replace

from perf import trials
from perf.bench import Bench
from perf.catalogue import CATALOGUE
from perf.workload import Workload


def run(bench: Bench) -> None:
    entries = [replace(entry, share=1) for entry in CATALOGUE]
    for slots in (10, 100):
        load = Workload(bench.jobs(3000), slots, writes_row=True)
        title = f"Handlers that write a row, {slots} slots"
        bench.race(title, trials.drain, load, entries=entries, usual=["all"])
