"""Work unlike the no-op drain: live producers, large payloads, failures, a slow network."""

from dataclasses import replace

from perf import trials
from perf.bench import Bench
from perf.catalogue import ASYNC, PEERS, SYNC
from perf.workload import Workload

STREAMS = {
    "A producer and a worker at once, 100 jobs a transaction": Workload(25_000, batch=100),
    "32 producers and a worker, one job a transaction": Workload(3000, batch=1, producers=32),
}
PAYLOADS = {
    "100 B": Workload(50_000, text_bytes=100),
    "1 kB": Workload(50_000, text_bytes=1000),
    "10 kB": Workload(25_000, text_bytes=10_000, batch=1000),
    "100 kB": Workload(3000, text_bytes=100_000, batch=100),
}
DRAINS = {
    **{f"Payloads of {size}, drain": load for size, load in PAYLOADS.items()},
    "50 queues": Workload(20_000, queues=50),
    "10 priorities": Workload(30_000, priorities=10),
    "10% of jobs fail once": Workload(25_000, fail_every=10),
    "Handlers that sleep 1 to 100 ms, 100 slots": Workload(3500, sleep=(0.001, 0.1)),
    "Handlers that sleep 1 to 100 ms, 1000 slots": Workload(20_000, 1000, sleep=(0.001, 0.1)),
    "2 ms of network delay": Workload(15_000, round_trip=0.002),
}
ENQUEUES = {
    "Payloads of 1 kB, enqueue": replace(PAYLOADS["1 kB"], jobs=150_000),
    "Payloads of 100 kB, enqueue": replace(PAYLOADS["100 kB"], jobs=5000),
}


def run(bench: Bench) -> None:
    kinds = ((trials.stream, STREAMS), (trials.drain, DRAINS), (trials.enqueue, ENQUEUES))
    for trial, loads in kinds:
        for title, load in loads.items():
            # Threads and coroutines differ most where handlers wait.
            entries = [SYNC, ASYNC, *PEERS] if load.sleep else [SYNC, *PEERS]
            sized = replace(load, jobs=bench.jobs_up_to(load.jobs))
            bench.race(title, trial, sized, entries=entries)
