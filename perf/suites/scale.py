"""Claim time with ten times the backlog, the history or the future jobs, up to 5 million rows."""

import time
from functools import partial

from sqlalchemy import URL

from perf import database
from perf.app import App, Job
from perf.bench import Bench
from perf.stats import Metrics, check_count, latencies

BATCH = 10
CLAIMS = 1000
WORKED = 20_000
# These name their queue and priority, or the worker would spend the measurement filling those in.
LIVE = "jobs (task, payload, queue, priority, run_at) SELECT 'noop', {payload}, 'default', 0, now()"
MASSES = {
    "backlog": LIVE,
    "history": "jobs_history (task, payload, id, status, finished_at) "
    "SELECT 'noop', {payload}, -n, 'cancelled', now()",
    "future jobs": f"{LIVE} + '1 day'",
}
PAYLOAD = """'{"n": 0, "text": "sixteen letters."}'"""


def trial(url: URL, mass: str, rows: int) -> Metrics:
    """The jobs that are timed stand in the same lane as the mass."""
    app = App(url)
    app.jobs.worker(burst=True).run()  # makes history's partitions
    app.fill(app.noop, CLAIMS * BATCH + WORKED)
    insert = MASSES[mass].format(payload=PAYLOAD)
    database.execute(url, f"INSERT INTO {insert} FROM generate_series(1, {rows}) n")
    # Otherwise autovacuum would start on the new rows in the middle of the measurement.
    database.execute(url, "VACUUM ANALYZE")
    return {**latencies(claim_times(app)), "worker jobs/s": worker_rate(app)}


def claim_times(app: App) -> list[float]:
    seconds = []
    with app.Session(expire_on_commit=False) as session:
        for _ in range(CLAIMS):
            start = time.perf_counter()
            rows = session.claim(Job, limit=BATCH, lease=60)
            session.commit()
            seconds.append(time.perf_counter() - start)
            check_count("claimed jobs", len(rows), BATCH)
            session.complete(rows)
            session.commit()
    return seconds


def worker_rate(app: App) -> float:
    """By the finish times in history, since counting it would take longer than the work."""
    last = CLAIMS * BATCH + WORKED
    with app.jobs.worker(concurrency=100):
        while database.scalar(app.url, f"SELECT EXISTS (SELECT FROM jobs WHERE id = {last})"):
            time.sleep(0.1)
    rate = f"""
        SELECT count(*) / date_part('epoch', max(finished_at) - min(started_at))
        FROM jobs_history WHERE id > {CLAIMS * BATCH} AND id <= {last}"""
    return float(database.scalar(app.url, rate))


def run(bench: Bench) -> None:
    most = bench.jobs(5_000_000)
    for mass in MASSES:
        sizes = {f"{rows:,}": partial(trial, mass=mass, rows=rows) for rows in (most // 10, most)}
        bench.compare(
            f"Claims beside the {mass}", sizes, ratios=["p50 ms", "worker jobs/s"], timeout=600
        )
