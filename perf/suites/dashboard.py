"""Every page of the dashboard, over HTTP, on large tables."""

import socket
import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlencode

import uvicorn
from sqlalchemy import URL

from perf import backlog, database
from perf.bench import Bench
from perf.stats import CheckFailed, Metrics, timed
from sqla_queue import JobQueue
from sqla_queue.dashboard import Dashboard
from sqla_queue.monitoring.sessions import open_session

LOADS = 5
SCHEDULES = 100_000
FLOW = 100_000
"""The parents of the job that has the largest flow."""

# Each schedule has had ten runs, spread over history. The latest run of one in a thousand is dead.
_FILL_SCHEDULES = """
INSERT INTO jobs_schedules (name, task, every, payload, timed_at, next_tick, due_at, job_ids)
SELECT 'customer ' || n, 'sync_account', 86400, '{{}}', now(), at, at, ARRAY(
    SELECT CASE WHEN run = 0 AND n % 1000 = 0 THEN {dead} ELSE {finished} * (9 - run) / 10 + n END
    FROM generate_series(0, 9) AS run)
FROM generate_series(1, {count}) AS n, LATERAL (SELECT now() + interval '1 day') AS next (at)"""

# A dead job waits for done ones, and for one that is dead too.
_FILL_FLOW = """
INSERT INTO jobs_dependencies (child_id, parent_id, state)
SELECT {dead} + 100, n, 'done' FROM generate_series(1000, 1000 + {count}) AS n
UNION ALL SELECT {dead} + 100, {dead}, 'dead'"""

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
        "jobs?error=answered&status=dead": "answered",
        "jobs?status=waiting": "No ",
        "jobs?status=dead&error_pattern=KeyError%3A+%23": "KeyError",
    },
    "argument": {
        "jobs?argument=nobody@example.com": "Searched back to",
        "jobs?argument=Customer{dead}@Example.com&status=dead": "order_id=",
        "jobs?argument=example.com": "order_id=",
        "jobs?argument=1&status=done": "Searched back to",
        "jobs?argument=CUSTOMER100@example.com&cursor=1000": "order_id=",
    },
    "job": {"job?id=100": "Traceback"},
    "flow": {"job?id={dead}": "Retry the flow", "jobs?flow={dead}&status=dead": "order_id="},
    "tasks": {f"tasks?period={period}": "Mean run" for period in ("5m", "1h", "24h", "7d")},
    "dead": {"dead": "answered 503"},
    "schedules": {
        "schedules": "10 done",
        "schedules?after=n": "0 3 * * *",
        "schedules?failing=1": "1 dead",
        "schedules?overdue=1": "No schedules match",
        "schedules?name=mer+999": "customer 999",
    },
    "workers": {"workers": "Workers"},
    "topics": {"topics": "warehouse"},
    "doctor": {"doctor": "Readings"},
}
CONFIRMATIONS = {
    "confirm dead": [
        ("discard", "status=dead"),
        ("retry", "status=dead&task=send_receipt&error_pattern=KeyError%3A+%23"),
    ],
    "confirm due": [
        ("cancel", "status=due"),
        ("cancel", "status=due&queue=mail&task=resize_image"),
        ("cancel", "status=due&column=tenant_id&value=7"),
    ],
    "confirm search": [
        ("discard", "status=dead&error=answered"),
        ("discard", "status=dead&argument=example.com"),
    ],
    "confirm flow": [("retry", "status=dead&flow={dead}")],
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


def ask_to(connection: HTTPConnection, change: str, matching: str) -> None:
    """Press a button that changes all matching jobs, and load its confirmation."""
    connection.request("GET", "/-/icon.svg")
    (response := connection.getresponse()).read()
    cookie = response.headers["Set-Cookie"].partition(";")[0]
    form = urlencode({"csrf": cookie.partition("=")[2], "matching": matching})
    headers = {"Cookie": cookie, "Content-Type": "application/x-www-form-urlencoded"}
    connection.request("POST", f"/jobs/{change}", form, headers)
    (response := connection.getresponse()).read()
    load(connection, response.headers["Location"].removeprefix("/jobs/"), f"Yes, {change}")


def fill(url: URL, live: int) -> JobQueue:
    jobs, finished = backlog.backlog(url, live).jobs, live * backlog.FINISHED_PER_LIVE
    ids = {"finished": finished, "dead": _dead_job(live)}
    database.execute(url, _FILL_SCHEDULES.format(count=SCHEDULES * live // backlog.LIVE, **ids))
    database.execute(url, _FILL_FLOW.format(count=FLOW * live // backlog.LIVE, **ids))
    database.execute(url, "VACUUM ANALYZE jobs_schedules, jobs_dependencies")
    return jobs


def _dead_job(live: int) -> int:
    return live * backlog.FINISHED_PER_LIVE // 100 * 100 + 100


def trial(url: URL, live: int) -> Metrics:
    """The median time of the slowest page of each kind, beside that of counting every job."""
    jobs = fill(url, live)
    jobs.task(name="prune", cron="0 3 * * *")(lambda: None)
    jobs.topic("order.paid").subscriber(group="warehouse")(lambda event: None)
    with connected(jobs) as connection:

        def median(action: Callable[..., None], *arguments: str) -> float:
            once = partial(action, connection, *arguments)
            return statistics.median(timed(once) for _ in range(LOADS))

        dead = _dead_job(live)
        seconds = {
            kind: max(median(load, page.format(dead=dead), words) for page, words in pages.items())
            for kind, pages in PAGES.items()
        }
        for kind, changes in CONFIRMATIONS.items():
            seconds[kind] = max(
                median(ask_to, change, matching.format(dead=dead)) for change, matching in changes
            )
    with open_session(jobs) as session:
        seconds["exact counts"] = timed(partial(jobs.counts, session, exact=True))
    return {f"{kind} ms": 1000 * each for kind, each in seconds.items()}


def run(bench: Bench) -> None:
    live = bench.jobs(backlog.LIVE)
    sizes = f"{live:,} live, {live * backlog.FINISHED_PER_LIVE:,} finished"
    bench.compare("Dashboard pages", {sizes: partial(trial, live=live)}, timeout=600)
