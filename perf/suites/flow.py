"""Flow control: each feature beside the plain rate, behind blocked jobs, and at a wide fan-in."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import URL, text
from sqlalchemy.orm import DeclarativeBase, Mapped

from perf import database
from perf.app import App, noop
from perf.bench import Bench
from perf.stats import Metrics, check_count, timed
from sqla_queue import JobMixin, Limit

SLOTS = 100
KEYS = 500
"""Tenants or serial keys: several for each slot, so that the rule holds nothing back."""


class Base(DeclarativeBase):
    pass


class Job(JobMixin, Base):
    __tablename__ = "jobs"
    tenant_id: Mapped[int | None]


Variant = Callable[[App, int], Any]
"""The task, with its options, for the jobs of one of the `KEYS` groups."""


def batch(items: list[dict[str, Any]]) -> None:
    pass


def limited(limit: Limit) -> Variant:
    def variant(app: App, key: int) -> Any:
        task = app.jobs.tasks.get("limited") or app.jobs.task(name="limited", limit=limit)(noop)
        return task.using(columns={"tenant_id": key % 10})

    return variant


def batched(app: App, key: int) -> Any:
    return app.jobs.tasks.get("batch") or app.jobs.batch_task(size=100)(batch)


def debounced(app: App) -> Any:
    return app.noop.using(unique=lambda n: n, debounce=0.001, debounce_max=60)


def after_a_parent(app: App, key: int) -> Any:
    with app.Session.begin() as session:
        parent = session.enqueue(app.noop, key, "parent")
    return app.noop.using(after=parent)


FEATURES: dict[str, tuple[Variant, dict[str, Any]]] = {
    "plain": (lambda app, key: app.noop, {}),
    "unique": (lambda app, key: app.noop.using(unique=True), {}),
    "debounce": (lambda app, key: debounced(app), {}),
    "serial, 500 keys": (lambda app, key: app.noop.using(serial=key), {}),
    "running limit": (limited(Limit(running=10_000)), {}),
    "running limit by column": (limited(Limit(running=10_000, by=Job.tenant_id)), {}),
    "rate limit": (limited(Limit(rate=10_000_000)), {}),
    "fair shares, 500 tenants": (
        lambda app, key: app.noop.using(columns={"tenant_id": key}),
        {"fair_by": Job.tenant_id},
    ),
    "aging, 10 priorities": (lambda app, key: app.noop.using(priority=key % 10), {"aging": 1}),
    "dependants, 500 parents": (after_a_parent, {}),
    "batches of 100": (batched, {}),
    "beside a cron task": (lambda app, key: app.noop, {}),
}


def feature(url: URL, name: str, jobs: int) -> Metrics:
    variant, options = FEATURES[name]
    app = App(url, Job, **options)
    if "cron" in name:
        app.jobs.task(name="tick", cron="0 0 29 2 *")(lambda: None)
    each = max(1, jobs // KEYS)
    for key in range(KEYS):
        task = variant(app, key)
        with app.Session.begin() as session:
            session.enqueue_many(task, ({"n": key * each + n, "text": "x"} for n in range(each)))
    database.execute(url, "ANALYZE")
    return {"jobs/s": app.drain_rate(database.scalar(url, "SELECT count(*) FROM jobs"), SLOTS)}


def requests(url: URL, keys: int | None, count: int) -> Metrics:
    """One request a transaction: plain, or debounced under this many keys."""
    app = App(url, Job)
    task = debounced(app) if keys else app.noop

    def run() -> None:
        for n in range(count):
            with app.Session.begin() as session:
                session.enqueue(task, n % (keys or count), "x")

    seconds = timed(run)
    check_count("jobs", database.scalar(url, "SELECT count(*) FROM jobs"), keys or count)
    return {"requests/s": count / seconds}


def behind_blocked(url: URL, kind: str | None, blocked: int, jobs: int) -> Metrics:
    app, may_finish = App(url, Job), threading.Event()
    narrow = app.jobs.task(name="narrow", limit=Limit(running=1))(lambda n, text: may_finish.wait())
    with app.Session.begin() as session:
        blocker = session.enqueue(app.noop.using(delay=3600, serial="key"), 0, "x")
    held = {
        "serial": app.noop.using(serial="key"),
        "dependants": app.noop.using(after=blocker),
        "limit": narrow,
    }
    if kind:
        app.fill(held[kind].using(priority=1), blocked)
    app.fill(app.noop.using(queue="first"), 1)
    if kind != "limit":  # new waiting jobs are looked at once, which is not what is measured
        app.drain_rate(1)
    app.fill(app.noop, jobs)
    database.execute(url, "VACUUM")  # or else autovacuum would visit the new rows meanwhile
    with app.jobs.worker(concurrency=SLOTS) as worker:
        while app.done() < jobs + 1:
            time.sleep(0.25)
        worker.stop()
        may_finish.set()
    span = (
        "SELECT extract(epoch FROM max(finished_at) - min(started_at)) FROM jobs_history "
        "WHERE task = 'noop' AND queue = 'default'"
    )
    with app.engine.connect() as connection:
        return {"jobs/s": jobs / float(connection.execute(text(span)).scalar_one())}


def fan_in(url: URL, parents: int) -> Metrics:
    app = App(url, Job)

    def run() -> None:
        with app.Session.begin() as session:
            parts = session.enqueue_many(app.noop, ({"n": n, "text": "x"} for n in range(parents)))
            session.enqueue(app.noop.using(after=parts), 0, "callback")
        app.jobs.worker(concurrency=SLOTS, burst=True).run()

    seconds = timed(run)
    check_count("finished jobs", app.done(), parents + 1)
    return {"parents/s": parents / seconds, "seconds": seconds}


def run(bench: Bench) -> None:
    jobs, blocked = bench.jobs(30_000), bench.jobs(500_000)
    bench.compare(
        f"Flow control that holds nothing back, {SLOTS} slots",
        {name: partial(feature, name=name, jobs=jobs) for name in FEATURES},
    )
    count = bench.jobs(3_000)
    bench.compare(
        "Enqueueing, one request a transaction",
        {
            name: partial(requests, keys=keys, count=count)
            for name, keys in {"plain": None, "debounce": count, "debounce, one key": 1}.items()
        },
    )
    bench.compare(
        f"Plain jobs behind {blocked:,} blocked ones",
        {
            kind or "none": partial(behind_blocked, kind=kind, blocked=blocked, jobs=jobs)
            for kind in (None, "serial", "dependants", "limit")
        },
        timeout=600,
    )
    bench.compare(
        "Fan-in, from enqueue to the callback's end",
        {
            f"{parents:,} parents": partial(fan_in, parents=parents)
            for parents in (bench.jobs(100_000) // share for share in (10, 3, 1))
        },
    )
