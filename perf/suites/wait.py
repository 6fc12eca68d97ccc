"""The wait under a steady 5,000 jobs a second, after ten minutes behind an old snapshot."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from sqlalchemy import URL

from perf import database
from perf.app import App
from perf.bench import Bench
from perf.process import spawn
from perf.stats import Metrics, check_count
from perf.suites.snapshot import old_snapshot
from perf.suites.steady import BATCH, produce, work

RATE = 5_000
LAST_SECONDS = """
SELECT percentile_cont(ARRAY[0.5, 0.99]) WITHIN GROUP (
    ORDER BY date_part('epoch', started_at - enqueued_at) * 1000)
FROM jobs_history WHERE enqueued_at > to_timestamp(%s)
"""


def trial(url: URL, seconds: int, last: float, is_behind_snapshot: bool) -> Metrics:
    """Measure the `last` seconds, and then a job whose transaction was open all along."""
    app, batches = App(url), seconds * RATE // BATCH
    with spawn(partial(work, url)) as worker, ExitStack() as stack:
        worker.wait_until(lambda: database.scalar(url, "SELECT count(*) FROM jobs_registry"))
        late = stack.enter_context(app.Session())
        enqueue_late = partial(late.enqueue, app.noop, n=0, text="")
        if is_behind_snapshot:
            stack.enter_context(old_snapshot(url))
            job = enqueue_late()
            late.flush()
        started = time.time()
        produce(app, worker, batches, points=1, rate=RATE)
        ended = time.time()
        if not is_behind_snapshot:  # an open transaction would itself hold vacuum back
            job = enqueue_late()
        late.commit()
        start = f"SELECT date_part('epoch', started_at) FROM jobs_history WHERE id = {job.id}"
        worker.wait_until(lambda: not database.scalar(url, "SELECT count(*) FROM jobs"))
        late_wait = database.scalar(url, start) - ended
    check_count("finished jobs", app.done(), batches * BATCH + 1)
    with database.connect(url) as connection:
        [[(median, p99)]] = connection.execute(LAST_SECONDS, [ended - last]).fetchall()
    return {
        "p50 ms": median,
        "p99 ms": p99,
        "late commit ms": late_wait * 1000,
        "jobs/s": batches * BATCH / (ended - started),
    }


def run(bench: Bench) -> None:
    seconds = max(bench.jobs(10 * 60 * RATE) // RATE, 4)
    normal = min(seconds, 60)
    timed = partial(trial, last=normal / 2)
    replace(bench, runs=1).compare(
        f"Enqueue to claim at {RATE:,} jobs a second",
        {
            f"normal, after {normal} s": partial(timed, seconds=normal, is_behind_snapshot=False),
            f"old snapshot, after {seconds} s": partial(
                timed, seconds=seconds, is_behind_snapshot=True
            ),
        },
        timeout=2 * seconds + 120,
    )
