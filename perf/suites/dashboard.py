"""Every page of the dashboard, over HTTP, on large tables."""

import socket
import statistics
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection

import uvicorn
from sqlalchemy import URL

from perf import backlog
from perf.bench import Bench
from perf.stats import CheckFailed, Metrics, timed
from sqla_queue import JobQueue
from sqla_queue.dashboard import Dashboard
from sqla_queue.monitoring.sessions import open_session

LOADS = 5

# For each figure, the pages behind it and words that each must hold.
PAGES = {
    "overview": {"": "Throughput", "?queue=mail": "Throughput"},
    "week": {"?period=24h": "24h", "?period=7d": "7d ago"},
    "jobs": {
        f"jobs?status={status}": "order_id="
        for status in ("", "due", "scheduled", "processing", "dead", "done", "cancelled")
    },
    "search": {
        "jobs?task=resize_image&queue=mail": "order_id=",
        "jobs?column=tenant_id&value=7": "order_id=",
        "jobs?column=tenant_id&value=-1": "No ",
        "jobs?error=no+such+error": "No ",
        "jobs?status=waiting": "No ",
        "jobs?status=dead&error_pattern=KeyError%3A+%23": "KeyError",
    },
    "job": {"job?id=100": "Traceback"},
    "dead": {"dead": "TimeoutError"},
    "workers": {"workers": "Workers", "schedules": "0 3 * * *"},
    "topics": {"topics": "warehouse"},
    "doctor": {"doctor": "Readings"},
}


@contextmanager
def connected(jobs: JobQueue) -> Iterator[HTTPConnection]:
    dashboard = Dashboard(jobs, authorize=lambda request: True)
    server = uvicorn.Server(uvicorn.Config(dashboard, log_level="warning", timeout_keep_alive=60))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        yield HTTPConnection(*listener.getsockname())


def load(connection: HTTPConnection, page: str, words: str) -> None:
    connection.request("GET", f"/jobs/{page}")
    response = connection.getresponse()
    if words not in response.read().decode() or response.status != 200:
        raise CheckFailed(f"/jobs/{page} gave {response.status}, or lacks {words!r}")


def trial(url: URL, live: int) -> Metrics:
    """The median time of the slowest page of each kind, beside that of counting every job."""
    jobs = backlog.backlog(url, live).jobs
    jobs.task(name="prune", cron="0 3 * * *")(lambda: None)
    jobs.topic("order.paid").subscriber(group="warehouse")(lambda event: None)
    with connected(jobs) as connection:

        def median(page: str, words: str) -> float:
            action = partial(load, connection, page, words)
            return statistics.median(timed(action) for _ in range(LOADS))

        seconds = {kind: max(map(median, pages, pages.values())) for kind, pages in PAGES.items()}
    with open_session(jobs) as session:
        seconds["exact counts"] = timed(partial(jobs.counts, session, exact=True))
    return {f"{kind} ms": 1000 * each for kind, each in seconds.items()}


def run(bench: Bench) -> None:
    live = bench.jobs(backlog.LIVE)
    sizes = f"{live:,} live, {live * backlog.FINISHED_PER_LIVE:,} finished"
    bench.compare("Dashboard pages", {sizes: partial(trial, live=live)}, timeout=600)
