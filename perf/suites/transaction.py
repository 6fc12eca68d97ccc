"""What one job adds to an ORM transaction that inserts one row."""

import json
from collections.abc import Callable
from functools import partial

from sqlalchemy import URL, text

from perf import database
from perf.app import App
from perf.bench import Bench
from perf.receipts import Receipt
from perf.stats import Metrics, check_count, timed
from sqla_queue import QueueSession

WARM_UP = 50
TEXT = "sixteen letters."
INSERT = text("INSERT INTO jobs (task, payload) VALUES ('noop', CAST(:payload AS jsonb))")

AddJob = Callable[[App, QueueSession, int], None]


def by_hand(app: App, session: QueueSession, n: int) -> None:
    session.execute(INSERT, {"payload": json.dumps({"n": n, "text": TEXT})})


def by_library(app: App, session: QueueSession, n: int) -> None:
    session.enqueue(app.noop, n=n, text=TEXT)


def commit_row(app: App, n: int, add_job: AddJob | None) -> None:
    with app.Session.begin() as session:
        session.add(Receipt(n=n, text=TEXT))
        if add_job:
            add_job(app, session, n)


def trial(url: URL, add_job: AddJob, count: int) -> Metrics:
    app = App(url)
    # The difference is smaller than the drift between runs, so the two kinds take turns.
    pairs = [
        (timed(partial(commit_row, app, n, None)), timed(partial(commit_row, app, n, add_job)))
        for n in range(WARM_UP + count)
    ]
    check_count("jobs", database.scalar(url, "SELECT count(*) FROM jobs"), len(pairs))
    alone, with_job = (sum(kind) / count * 1e6 for kind in zip(*pairs[WARM_UP:], strict=True))
    return {"added %": (with_job / alone - 1) * 100, "row µs": alone, "row and job µs": with_job}


def run(bench: Bench) -> None:
    ways = {"a hand-written INSERT": by_hand, "session.enqueue()": by_library}
    bench.compare(
        "One job added to a one-row transaction",
        {name: partial(trial, add_job=way, count=bench.jobs(2000)) for name, way in ways.items()},
    )
