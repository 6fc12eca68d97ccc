"""The measurements that any system can take part in, timed the same way for all.

A trial runs in the system's own environment. It starts the worker and the producers as further
processes, and compares their readings of the monotonic clock, which the whole machine shares.
"""

import gc
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import Barrier
from typing import NamedTuple

from sqlalchemy import URL

from perf import database
from perf.catalogue import Entry
from perf.process import in_parallel, spawn
from perf.stats import Metrics, check_count, latencies, percentile
from perf.systems import System
from perf.watched import watched_worker
from perf.workload import Workload

ENQUEUE_SECONDS = 1.5  # a producer begins no transaction after this long


class Commit(NamedTuple):
    numbers: range
    called: float
    returned: float


def drain(url: URL, entry: Entry, load: Workload) -> Metrics:
    """Fill the queue, then time one worker from its first handler to its last commit."""
    load = entry.shortened(load)
    with installed(url, entry, load) as system:
        for numbers in load.batches():
            system.enqueue(numbers)
        database.execute(url, "ANALYZE")
        wal_before = database.wal_position(url)
        with watched_worker(system, entry) as worker:
            end = worker.wait_until_finished()
    warm = percentile(worker.times, 20)
    memory = [megabytes for when, megabytes in worker.memory.items() if when >= warm]
    return {
        "jobs/s": load.jobs / (end - min(worker.times)),
        "peak MB": max(worker.memory.values()),
        "growth MB": memory[-1] - memory[0],
        **_wal(system, wal_before, load.jobs),
        "jobs": load.jobs,
    }


def enqueue(url: URL, entry: Entry, load: Workload) -> Metrics:
    """Time one producer from building its first payload to its last commit."""
    with installed(url, entry, load) as system:
        system.enqueue(range(1))  # connects
        wal_before = database.wal_position(url)
        start = time.monotonic()
        for numbers in replace(load, jobs=1 + load.jobs).batches(first=1):
            system.enqueue(numbers)
            jobs, seconds = numbers[-1], time.monotonic() - start
            if seconds > ENQUEUE_SECONDS:
                break
        wal = _wal(system, wal_before, jobs)
        check_count("waiting jobs", system.waiting(), 1 + jobs)
    return {"jobs/s": jobs / seconds, **wal, "jobs": jobs}


def stream(url: URL, entry: Entry, load: Workload) -> Metrics:
    """Time producers and a running worker together, from the first enqueue to the last commit."""
    load = entry.shortened(load)
    commits, _, end = _produce_and_work(url, entry, load)
    start = min(commit.called for commit in commits)
    produced = max(commit.returned for commit in commits)
    return {
        "jobs/s": load.jobs / (end - start),
        "enqueued/s": load.jobs / (produced - start),
        "jobs": load.jobs,
    }


def offered(url: URL, entry: Entry, load: Workload) -> Metrics:
    """Offer jobs by a timetable. A job's wait runs from its place in that to its handler's start.

    So a producer that falls behind adds to the wait, as does a worker.
    """
    commits, started, _ = _produce_and_work(url, entry, load)
    waits = latencies(started[n] - commit.called for commit in commits for n in commit.numbers)
    return {"jobs/s": load.jobs / (max(started) - commits[0].called), **waits, "jobs": load.jobs}


def latency(url: URL, entry: Entry, load: Workload) -> Metrics:
    """Time each job from the return of its commit, and from the enqueue call, to its handler."""
    commits, started, _ = _produce_and_work(url, entry, load)
    jobs = [(started[n], commit) for commit in commits for n in commit.numbers]
    # A broker can deliver a job before its producer hears that it is stored.
    from_commit = latencies(max(start - commit.returned, 0) for start, commit in jobs)
    from_call = latencies(start - commit.called for start, commit in jobs)
    return from_commit | {f"from call, {unit}": value for unit, value in from_call.items()}


@contextmanager
def installed(url: URL, entry: Entry, load: Workload) -> Iterator[System]:
    with entry.adapter.serve(url) as address:
        system = entry.adapter(address, load, **entry.options)
        system.install()
        yield system


def _wal(system: System, before: int, jobs: int) -> Metrics:
    if system.url.get_backend_name() != "postgresql":
        return {}
    return {"WAL B/job": (database.wal_position(system.url) - before) / jobs}


def _produce_and_work(
    url: URL, entry: Entry, load: Workload
) -> tuple[list[Commit], list[float], float]:
    # Some jobs aren't timed: job 0 shows that the worker is up, and one warms up each producer.
    load = replace(load, jobs=1 + load.producers + load.jobs)
    with installed(url, entry, load) as system:
        system.enqueue(range(1))
        with watched_worker(system, entry) as worker:
            worker.wait_for_job(0)
            with spawn(partial(_run_producers, system.url, entry, load)) as producers:
                commits = producers.result()
            end = worker.wait_until_finished()
    return commits, list(worker.times), end


def _run_producers(url: URL, entry: Entry, load: Workload) -> list[Commit]:
    build = partial(entry.adapter, url, load, **entry.options)
    results = in_parallel(partial(_produce, build), load.producers)
    return [commit for commits in results for commit in commits]


def _produce(build: "partial[System]", index: int, barrier: Barrier) -> list[Commit]:
    system = build()
    pauses = random.Random(index)
    commits = []
    system.enqueue(range(1 + index, 2 + index))
    gc.collect()  # or the first full collection after the imports would stall the timetable
    barrier.wait()
    load, start = system.load, time.monotonic()
    for count, numbers in enumerate(load.batches(first=1 + load.producers + index)):
        if load.interval:
            time.sleep(load.interval * pauses.uniform(0.5, 1.5))
        called = time.monotonic()
        if load.rate:
            called, now = start + count * load.batch / load.rate, called
            time.sleep(max(called - now, 0))
        system.enqueue(numbers)
        commits.append(Commit(numbers, called, time.monotonic()))
    return commits
