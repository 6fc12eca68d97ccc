"""2,000 jobs a second for 20 minutes, plotted to perf/results/. --jobs sets another length."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from sqlalchemy import URL

from perf import database
from perf.app import TEXT, App
from perf.bench import Bench
from perf.process import ROOT, Child, spawn
from perf.stats import Metrics, check_count

RATE = 2_000
BATCH = 20
POINTS = 120
PLOT = ROOT / "perf" / "results" / "steady.png"
PANELS = {
    "Jobs a second": ["jobs/s"],
    "Enqueue to claim, ms": ["p50 ms", "p99 ms"],
    "Live table and indexes, MB": ["table MB"],
    "Worker memory, MB": ["worker MB"],
}
BY_WINDOW = """
SELECT count(id) / %(width)s, percentile_cont(ARRAY[0.5, 0.99]) WITHIN GROUP (
    ORDER BY date_part('epoch', started_at - enqueued_at) * 1000)
FROM jobs_history RIGHT JOIN generate_series(0, %(last)s) AS slot
  ON slot = floor((date_part('epoch', finished_at) - %(start)s) / %(width)s)::int
GROUP BY slot ORDER BY slot
"""

Series = dict[str, list[float]]


def work(url: URL) -> None:
    App(url).jobs.worker(concurrency=100).run()


def produce(app: App, worker: Child[None], batches: int, points: int, rate: int = RATE) -> Series:
    """Enqueue on a fixed timetable, and take readings at `points` even steps."""
    series: Series = {"table MB": [], "worker MB": []}
    start, calls = time.monotonic(), [{"n": 0, "text": TEXT}] * BATCH
    for number in range(1, batches + 1):
        with app.Session.begin() as session:
            session.enqueue_many(app.noop, calls)
        if number * points // batches > len(series["table MB"]):
            worker.check_running()
            size = database.scalar(app.url, "SELECT pg_total_relation_size('jobs')")
            series["table MB"].append(size / 2**20)
            series["worker MB"].append(worker.process.memory_info().rss / 2**20)
        time.sleep(max(start + number * BATCH / rate - time.monotonic(), 0))
    return series


def trial(url: URL, seconds: int, plot: Path | None) -> Metrics:
    app, batches, points = App(url), seconds * RATE // BATCH, min(POINTS, seconds)
    with spawn(partial(work, url)) as worker:
        worker.wait_until(lambda: database.scalar(url, "SELECT count(*) FROM jobs_registry"))
        start = database.scalar(url, "SELECT date_part('epoch', now())")
        series = produce(app, worker, batches, points)
        worker.wait_until(lambda: not database.scalar(url, "SELECT count(*) FROM jobs"))
    check_count("finished jobs", app.done(), batches * BATCH)
    with database.connect(url) as connection:
        parameters = {"start": start, "width": seconds / points, "last": points - 1}
        windows = connection.execute(BY_WINDOW, parameters).fetchall()
    series["jobs/s"] = [rate for rate, _ in windows]
    for index, unit in enumerate(["p50 ms", "p99 ms"]):
        series[unit] = [waits[index] if waits else float("nan") for _, waits in windows]
    if plot:
        plot.parent.mkdir(exist_ok=True)
        draw(series, seconds, plot)
    # The first quarter is left out: the table grows until vacuum's first visits.
    quarter = points // 4
    return {
        f"{unit}, {name} quarter": mean(series[unit][part])
        for units in PANELS.values()
        for unit in units
        for name, part in {"2nd": slice(quarter, 2 * quarter), "4th": slice(-quarter, None)}.items()
    }


def draw(series: Series, seconds: int, path: Path) -> None:
    from matplotlib.figure import Figure  # here, lest it count towards the worker's memory

    figure = Figure(figsize=(8, 7), layout="constrained")
    figure.suptitle(f"One worker under a steady {RATE:,} jobs a second")
    panels = figure.subplots(len(PANELS), sharex=True)
    for axes, (title, units) in zip(panels, PANELS.items(), strict=True):
        for unit in units:
            values = series[unit]
            minutes = [(n + 1) * seconds / len(values) / 60 for n in range(len(values))]
            axes.plot(minutes, values, label=unit.split()[0])
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.2)
        axes.grid(alpha=0.3)
        if len(units) > 1:
            axes.legend(loc="upper right", ncols=len(units))
    panels[-1].set_xlabel("Minutes")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def run(bench: Bench) -> None:
    seconds = max(bench.jobs(20 * 60 * RATE) // RATE, 4)
    plot = PLOT if bench.scale == 1 else None  # --quick leaves the last plot alone
    trials = {"sqla_queue": partial(trial, seconds=seconds, plot=plot)}
    replace(bench, runs=1).compare(f"A steady load for {seconds} s", trials, timeout=seconds + 120)
