"""100,000 stored schedules: how late their ticks are, what plain jobs lose, and an idle look."""

import time
from contextlib import ExitStack, closing
from functools import partial
from statistics import mean

from sqlalchemy import URL

from perf import database
from perf.app import TEXT, App, noop
from perf.bench import Bench
from perf.stats import Metrics, check_count, timed
from perf.suites.snapshot import old_snapshot
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.schedules.ticker import Ticker

SLOTS = 100
LEAD = 2
"""Seconds from storing the schedules to their first tick, in which the worker starts."""


def store(app: App, count: int, *, every: float, spread: float, lead: float = LEAD) -> None:
    """Copies of one schedule, whose first ticks lie evenly over `spread` seconds."""
    task = app.jobs.task(name="tick")(noop)
    with app.Session.begin() as session:
        app.jobs.schedule(session, "0", task, every=every, arguments={"n": 0, "text": TEXT})
    first = f"now() + interval '1 second' * ({lead} + n * {spread / count})"
    database.execute(
        app.url,
        "WITH model AS (DELETE FROM jobs_schedules RETURNING *) INSERT INTO jobs_schedules "
        "(name, task, every, payload, timed_at, next_tick, due_at) "
        f"SELECT 'feed ' || n, task, every, payload, timed_at, {first}, {first} "
        f"FROM model, generate_series(1, {count}) n",
    )
    database.execute(app.url, "ANALYZE jobs_schedules")


def lateness(url: URL, count: int, spread: float, runs_them: bool) -> Metrics:
    """From each tick to the INSERT of its job, by one worker."""
    app = App(url)
    store(app, count, every=3600, spread=spread)
    unticked = "SELECT count(*) FROM jobs_schedules WHERE due_at < now() + interval '30 minutes'"
    with app.jobs.worker(concurrency=SLOTS, queues=["default" if runs_them else "other"]):
        time.sleep(LEAD + spread)
        while database.scalar(url, unticked):
            time.sleep(1)
    both = (f"SELECT enqueued_at - run_at AS late FROM {name}" for name in ("jobs", "jobs_history"))
    ticks = f"({' UNION ALL '.join(both)}) ticks"
    check_count("ticks", database.scalar(url, f"SELECT count(*) FROM {ticks}"), count)
    late = "SELECT percentile_cont({}) WITHIN GROUP (ORDER BY date_part('epoch', late)) FROM {}"
    shares = {"worst s": 1, "median s": 0.5}
    return {name: database.scalar(url, late.format(share, ticks)) for name, share in shares.items()}


def plain_rate(url: URL, jobs: int, count: int, every: float) -> Metrics:
    app = App(url)
    app.fill(app.noop, jobs)
    if count:
        store(app, count, every=every, spread=every, lead=0)
    app.jobs.worker(concurrency=SLOTS, burst=True).run()
    plain = "FROM jobs_history WHERE task = 'noop'"
    check_count("plain jobs", database.scalar(url, f"SELECT count(*) {plain}"), jobs)
    span = f"SELECT date_part('epoch', max(finished_at) - min(started_at)) {plain}"
    return {"jobs/s": jobs / database.scalar(url, span)}


def idle(url: URL, count: int, has_snapshot: bool, seconds: float) -> Metrics:
    """The time that an idle worker's looks take, after every schedule has ticked twice."""
    app = App(url)
    with ExitStack() as stack:
        if has_snapshot:
            stack.enter_context(old_snapshot(url))
        store(app, count, every=3600, spread=0, lead=-7200)
        for hours in (1, 3):
            moved = f"due_at = due_at + interval '{hours} hours'"
            database.execute(url, f"UPDATE jobs_schedules SET {moved}")
        look = Ticker(app.jobs._columns, app.jobs.tasks)
        connection = stack.enter_context(closing(ServiceConnection(app.engine, "coordinator")))
        for _ in range(5):  # until the cost of a sweep is known
            time.sleep(look(connection))
        looks, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            looks.append(timed(partial(look, connection)) * 1000)
            time.sleep(1)
    return {"ms a look": mean(looks)}


def run(bench: Bench) -> None:
    count, jobs = bench.jobs(100_000), bench.jobs(150_000)
    spread = count / 10_000
    bench.compare(
        f"Lateness of the ticks of {count:,} schedules",
        {
            f"spread over {spread:g} s": partial(
                lateness, count=count, spread=spread, runs_them=True
            ),
            "on one moment": partial(lateness, count=count, spread=0, runs_them=True),
            "on one moment, run elsewhere": partial(
                lateness, count=count, spread=0, runs_them=False
            ),
        },
    )
    bench.compare(
        f"Plain jobs beside {count:,} schedules",
        {
            "none": partial(plain_rate, jobs=jobs, count=0, every=0),
            "every 5 minutes": partial(plain_rate, jobs=jobs, count=count, every=300),
            "every minute": partial(plain_rate, jobs=jobs, count=count, every=60),
        },
    )
    look = partial(idle, seconds=max(1, spread / 2))
    bench.compare(
        "An idle worker's look at the schedules",
        {
            "1 schedule": partial(look, count=1, has_snapshot=False),
            f"{count:,}": partial(look, count=count, has_snapshot=False),
            f"{count:,}, old snapshot": partial(look, count=count, has_snapshot=True),
        },
    )
