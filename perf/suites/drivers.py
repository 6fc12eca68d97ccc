"""The library on each driver, and as the `sqla-queue worker` command with its default logging."""

from perf import trials
from perf.bench import Bench
from perf.catalogue import PEERS, library
from perf.workload import Workload

DRIVERS = (
    library("psycopg"),
    library("psycopg2", driver="psycopg2"),
    library("async psycopg", asynchronous=True),
    library("asyncpg", asynchronous=True, driver="asyncpg"),
)
COMMAND = library("the worker command", command=True)


def run(bench: Bench) -> None:
    load = Workload(bench.jobs(50_000))
    bench.race(
        "Drain by driver, 100 slots", trials.drain, load, entries=[*DRIVERS, COMMAND, *PEERS]
    )
    bench.race("Enqueue by driver", trials.enqueue, load, entries=[*DRIVERS, *PEERS])
