"""Workflows of five steps beside DBOS and Absurd, a million sleeping ones, and very long ones."""

import time
from dataclasses import replace
from datetime import timedelta
from functools import partial

from sqlalchemy import URL

from perf import database, trials
from perf.app import App, Job
from perf.bench import Bench
from perf.catalogue import Entry, library
from perf.stats import Metrics, check_count
from perf.workload import Workload
from sqla_queue import Context, Snooze

STEPS = 5
SLOTS = 100
ROWS = frozenset({"rows"})
OURS = [
    replace(library(variant, asynchronous=asynchronous), module="sqla_queue_steps")
    for variant, asynchronous in (("def", False), ("async def", True))
]
ABSURD = Entry(
    "absurd",
    "threads",
    {"workers": 8, "batch": 10},
    supports=ROWS,
    most_jobs={1: 800},
    packages=("absurd-sdk==0.5.1", "absurdctl==0.5.1"),
)
ABSURD_ASYNC = replace(ABSURD, variant="async", options={**ABSURD.options, "asynchronous": True})
DBOS = Entry(
    "dbos",
    "direct calls",
    {"callers": 4},
    supports=ROWS,
    most_jobs={1: 500},
    packages=("dbos==3.9.0",),
    module="dbos_steps",
)
# Only like this is a row of DBOS's written exactly once, as those of the others are.
DBOS_TRANSACTIONS = replace(
    DBOS, variant="transactions", options={"callers": 4, "transactional": True}, most_jobs={1: 120}
)


def double(n: int) -> int:
    return 2 * n


def sleeper(ctx: Context, wants_message: bool) -> None:
    ctx.step("double", double, 1)
    if wants_message:
        ctx.wait_for("approved", str, timeout=timedelta(days=3))
    ctx.sleep("cool off", timedelta(days=3))


def put_to_sleep(app: App, count: int) -> None:
    """Run two workflows until they wait, and copy them with their steps."""
    task = app.jobs.task(name="sleeper")(sleeper)
    with app.Session.begin() as session:
        session.enqueue_many(task, [{"wants_message": each} for each in (False, True)])
    app.jobs.worker(burst=True).run()
    for table, key in (("jobs", "id"), ("jobs_steps", "job_id")):
        names = Job.metadata.tables[table].columns.keys()
        values = ", ".join(f"{key} + 2 * n" if name == key else name for name in names)
        database.execute(
            app.url,
            f"INSERT INTO {table} ({', '.join(names)}) "
            f"SELECT {values} FROM generate_series(1, {count // 2 - 1}) AS n, {table}",
        )
    database.execute(app.url, f"ALTER TABLE jobs ALTER id RESTART WITH {count + 1}")


def beside_sleepers(url: URL, jobs: int, sleepers: int) -> Metrics:
    """The plain jobs stand in the same lane as the sleeping ones."""
    app = App(url)
    if sleepers:
        put_to_sleep(app, sleepers)
    app.fill(app.noop, jobs)
    # Otherwise autovacuum and the checkpointer would start on the new rows during the measurement.
    database.execute(url, "VACUUM")
    database.execute(url, "CHECKPOINT")
    app.jobs.worker(concurrency=SLOTS, burst=True).run()
    check_count("plain jobs", app.done(), jobs)
    asleep = "SELECT count(*) FROM jobs WHERE run_at > now() + interval '2 days'"
    check_count("sleeping workflows", database.scalar(url, asleep), sleepers)
    span = "SELECT date_part('epoch', max(finished_at) - min(started_at)) FROM jobs_history"
    return {"jobs/s": jobs / database.scalar(url, span)}


def long_job(url: URL, steps: int) -> Metrics:
    """Time its steps, and then their replay by a second run."""
    app = App(url)
    calls: list[int] = []
    seconds: list[float] = []

    def note(n: int) -> int:
        calls.append(n)
        return double(n)

    @app.jobs.task(name="long")
    def long(ctx: Context) -> None:
        start = time.perf_counter()
        total = sum(ctx.step("note", note, n) for n in range(steps))
        seconds.append(time.perf_counter() - start)
        check_count("as the sum of the results", total, steps * (steps - 1))
        if len(seconds) == 1:
            raise Snooze(0)

    with app.Session.begin() as session:
        session.enqueue(long)
    app.jobs.worker(burst=True).run()
    check_count("finished jobs", app.done(), 1)
    check_count("calls of steps", len(calls), steps)
    first, replay = seconds
    return {"ms": first * 1000, "replay ms": replay * 1000}


def run(bench: Bench) -> None:
    entries = [*OURS, ABSURD, ABSURD_ASYNC, DBOS]
    load = Workload(bench.jobs(5_000), SLOTS, steps=STEPS)
    race = partial(bench.race, trial=trials.drain, usual=["all"])
    race("Five steps that do nothing", load=load, entries=entries)
    load = replace(load, jobs=bench.jobs(3_000), writes_row=True)
    race("Five steps that write a row", load=load, entries=[*entries, DBOS_TRANSACTIONS])

    sleepers = bench.jobs(500_000) * 2
    plain = partial(beside_sleepers, jobs=bench.jobs(100_000))
    bench.compare(
        "Plain jobs beside sleeping workflows",
        {"none": partial(plain, sleepers=0), f"{sleepers:,}": partial(plain, sleepers=sleepers)},
    )
    most = bench.jobs_up_to(10_000)
    bench.compare(
        "One job of many steps",
        {f"{steps:,}": partial(long_job, steps=steps) for steps in (most // 10, most)},
        ratios=["ms", "replay ms"],
    )
