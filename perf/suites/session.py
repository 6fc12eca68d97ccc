"""Handlers that change or add a row in the transaction that completes their job."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import uvloop
from sqlalchemy import URL
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from perf import database, trials
from perf.app import TEXT, App
from perf.bench import Bench
from perf.catalogue import BEANQUEUE, Entry, library
from perf.stats import Metrics, check_count, timed
from perf.systems.sqla_queue_orm import Work, by_number
from perf.workload import Workload

# It runs the handler for a batch of jobs in one thread, and commits once. This is its best.
ONE_THREAD = replace(BEANQUEUE, variant="adds, one thread", most_jobs={1: 3000})
# Its handlers can overlap only like this. More threads are no faster.
THREADS = replace(
    BEANQUEUE, variant="adds, threads", options={"threaded": True}, most_jobs={1: 600}
)
WAIT = 0.1


def orm(work: Work, label: str, *, asynchronous: bool = False) -> Entry:
    variant = f"{label}, async def" if asynchronous else label
    entry = library(variant, work=work, asynchronous=asynchronous)
    return replace(entry, module="sqla_queue_orm")


def both(work: Work, label: str) -> list[Entry]:
    return [orm(work, label), orm(work, label, asynchronous=True)]


def without_a_queue(url: URL, count: int, slots: int, asynchronous: bool) -> Metrics:
    """The transactions of the handler that queries, with nothing to claim or complete."""
    app = App(url)
    rows = f"SELECT n, n, '{TEXT}', 0 FROM generate_series(0, {count - 1}) AS n"
    database.execute(url, f"INSERT INTO receipts (id, n, text, copies) {rows}")
    database.execute(url, "ANALYZE")

    def write(first: int) -> None:
        for n in range(first, count, slots):
            with app.Session.begin() as session:
                session.scalars(by_number(n)).one().copies += 1

    def in_threads() -> None:
        with ThreadPoolExecutor(slots) as pool:
            list(pool.map(write, range(slots)))

    async def in_tasks() -> None:
        sessions = async_sessionmaker(create_async_engine(url, pool_size=slots))

        async def write_async(first: int) -> None:
            for n in range(first, count, slots):
                async with sessions.begin() as session:
                    (await session.scalars(by_number(n))).one().copies += 1

        await asyncio.gather(*map(write_async, range(slots)))

    seconds = timed((lambda: uvloop.run(in_tasks())) if asynchronous else in_threads)
    check_count("rows", database.scalar(url, "SELECT sum(copies) FROM receipts"), count)
    return {"jobs/s": count / seconds}


def run(bench: Bench) -> None:
    changes = both("changes", "changes")
    ours = [
        *changes,
        *both("adds", "adds"),
        *both("is the row", "RowQueue"),
        orm("batch", "batch_task"),
    ]
    for slots, jobs, peers in ((10, 8_000, [ONE_THREAD, THREADS]), (100, 16_000, [ONE_THREAD])):
        load = Workload(bench.jobs(jobs), slots, writes_row=True)
        title = f"Jobs that write a row, {slots} slots"
        bench.race(title, trials.drain, load, entries=[*ours, *peers], usual=["all"])

    for asynchronous, entry in enumerate(both("queries", "queries")):
        load = Workload(bench.jobs(4_000), 10, writes_row=True)
        alone = partial(without_a_queue, count=load.jobs, slots=10, asynchronous=bool(asynchronous))
        bench.compare(
            f"A query, then a write, {'async def' if asynchronous else 'def'}",
            {"No queue": alone, entry.name: partial(trials.drain, entry=entry, load=load)},
        )

    for entry in changes:
        load = Workload(bench.jobs(30_000), 1000, writes_row=True)
        waiting = replace(load, sleep=(WAIT, WAIT))
        bench.compare(
            f"1000 slots, {entry.variant}",
            {
                "No wait": partial(trials.drain, entry=entry, load=load),
                "100 ms outside": partial(trials.drain, entry=entry, load=waiting),
            },
        )
