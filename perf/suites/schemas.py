"""One worker on 300 tenants' schemas: its cost when idle, a new job's wait, and its drain rate."""

import random
import threading
import time
from functools import partial
from queue import SimpleQueue
from typing import Any

import psutil
from sqlalchemy import URL, create_engine, create_mock_engine

from perf import database
from perf.app import TEXT, Job, noop
from perf.bench import Bench
from perf.proxies import counting
from perf.stats import Metrics, check_count, latencies
from sqla_queue import JobQueue, QueueSession

TENANTS = 300
SLOTS = 100
IDLE_SECONDS = 6
WAKE_UPS = 100
_BACKENDS = """SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND application_name LIKE 'sqla_queue%'"""


class Tenants:
    """With no tenants, a plain queue in the default schema."""

    def __init__(self, url: URL, count: int) -> None:
        self.url, self.count = url, count
        self.names = [f"tenant_{number}" for number in range(count)] or ["public"]
        self.engine = create_engine(url)
        # One script for each schema takes a fraction of the time of create_all().
        parts: list[Any] = []
        Job.metadata.create_all(create_mock_engine(url, lambda ddl, *_, **__: parts.append(ddl)))
        script = ";".join(str(each.compile(dialect=self.engine.dialect)) for each in parts)
        with database.connect(url) as connection:
            for name in self.names:
                there = f"CREATE SCHEMA IF NOT EXISTS {name}; SET search_path = {name}"
                connection.execute(f"{there}; {script}")

    def queue(self, url: URL) -> JobQueue:
        return JobQueue(Job, create_engine(url), schemas=self.names if self.count else None)

    def session(self, name: str) -> QueueSession:
        translation = {None: name} if self.count else None
        return QueueSession(self.engine.execution_options(schema_translate_map=translation))

    def over_all(self, aggregate: str, table: str) -> Any:
        rows = " UNION ALL ".join(f"SELECT * FROM {name}.{table}" for name in self.names)
        return database.scalar(self.url, f"SELECT {aggregate} FROM ({rows}) jobs")


def idle(tenants: Tenants) -> Metrics:
    with counting(tenants.url) as (url, statements):
        jobs, threads, began = tenants.queue(url), threading.active_count(), time.monotonic()
        jobs.task(noop)
        with jobs.worker(concurrency=SLOTS):
            start = time.monotonic() - began
            time.sleep(2)
            before, connections = statements(), f"SELECT count(*) FROM ({_BACKENDS}) ours"
            time.sleep(IDLE_SECONDS)
            return {
                "idle statements a second": (statements() - before) / IDLE_SECONDS,
                "connections": database.scalar(tenants.url, connections),
                "threads": threading.active_count() - threads,
                "start s": start,
            }


def wake_ups(tenants: Tenants) -> Metrics:
    """From just before the commit to the handler, each time in a schema that has had no job yet."""
    jobs, started, waits = tenants.queue(tenants.url), SimpleQueue[float](), []
    task = jobs.task(name="note")(lambda: started.put(time.perf_counter()))
    with jobs.worker(concurrency=SLOTS):
        time.sleep(0.5)
        for name in random.sample(tenants.names * (1 if tenants.count else WAKE_UPS), WAKE_UPS):
            with tenants.session(name) as session:
                session.enqueue(task)
                session.flush()
                began = time.perf_counter()
                session.commit()
            waits.append(started.get(timeout=30) - began)
            time.sleep(0.02)
    return latencies(waits)


def drain(tenants: Tenants, count: int) -> Metrics:
    """From the first job's start to the last one's end, and the memory then."""
    jobs, each = tenants.queue(tenants.url), count // len(tenants.names)
    task = jobs.task(noop)
    for name in tenants.names:
        with tenants.session(name) as session, session.begin():
            session.enqueue_many(task, ({"n": n, "text": TEXT} for n in range(each)))
    with (worker := jobs.worker(concurrency=SLOTS)), database.connect(tenants.url) as connection:
        assert worker._services
        while worker._services.claimer.jobs_ended < each * len(tenants.names):
            time.sleep(0.1)
        backends = [psutil.Process(pid) for (pid,) in connection.execute(_BACKENDS)]
        private = sum(one.memory_info().rss - one.memory_info().shared for one in backends)
    done = tenants.over_all("count(*)", "jobs_history WHERE task = 'noop'")
    check_count("finished jobs", done, each * len(tenants.names))
    span = "date_part('epoch', max(finished_at) - min(started_at))"
    return {
        "jobs/s": done / tenants.over_all(span, "jobs_history WHERE task = 'noop'"),
        "worker MB": psutil.Process().memory_info().rss / 2**20,
        "backends MB": private / 2**20,
    }


def trial(url: URL, count: int, jobs: int) -> Metrics:
    """Making the schemas takes longer than any one measurement, so all three share them."""
    tenants = Tenants(url, count)
    at_rest = idle(tenants) | wake_ups(tenants)
    return drain(tenants, jobs) | at_rest


def run(bench: Bench) -> None:
    jobs = max(bench.jobs(180_000), TENANTS)
    bench.compare(
        f"One worker, and {jobs:,} jobs in all",
        {
            "plain queue": partial(trial, count=0, jobs=jobs),
            f"{TENANTS} schemas": partial(trial, count=TENANTS, jobs=jobs),
        },
    )
