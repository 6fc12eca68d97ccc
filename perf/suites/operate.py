"""`status`, a metrics scrape and searches on large tables, and what hooks cost a worker."""

import io
import logging
import statistics
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial

from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry, generate_latest
from sqlalchemy import URL

from perf import backlog
from perf.app import App
from perf.bench import Bench
from perf.stats import CheckFailed, Metrics, check_count, timed
from sqla_queue import JobQueue, Status
from sqla_queue.cli import terminal
from sqla_queue.cli.commands import status
from sqla_queue.monitoring import logs, prometheus, tracing
from sqla_queue.monitoring.sessions import open_session

LOOKS = 7


def look(url: URL, live: int) -> Metrics:
    """The median time of each way of looking, beside that of counting every job."""
    jobs = backlog.backlog(url, live).jobs
    registry = CollectorRegistry()
    registry.register(prometheus.QueueCollector(jobs))

    def show_status() -> None:
        with redirect_stdout(io.StringIO()):
            terminal.console().print(status.view(status.read([jobs])))

    def scrape() -> None:
        if b'sqla_queue_up{table="jobs"} 1.0' not in generate_latest(registry):
            raise CheckFailed("the scrape did not reach the database")

    with open_session(jobs) as session:
        exact, estimate = jobs.counts(session, exact=True), jobs.counts(session)
        check_count("jobs", sum(exact.values()), live * (1 + backlog.FINISHED_PER_LIVE))
        looks: dict[str, Callable[[], object]] = {
            "status": show_status,
            "scrape": scrape,
            "vain search": partial(jobs.find, session, columns={"tenant_id": "-1"}),
            "dead letters": partial(jobs.dead_letters, session),
            "hour's chart": partial(jobs.activity, session, 3600),
            "week's chart": partial(jobs.activity, session, 7 * 86_400),
            "exact counts": partial(jobs.counts, session, exact=True),
        }
        times = {
            f"{name} ms": 1000 * statistics.median(timed(action) for _ in range(LOOKS))
            for name, action in looks.items()
        }
    errors = (abs(estimate[each] / exact[each] - 1) for each in (Status.PENDING, Status.DONE))
    return times | {"estimates off by %": 100 * max(errors)}


def log(jobs: JobQueue) -> None:
    logs.instrument(jobs)
    logging.getLogger("sqla_queue").setLevel(logging.WARNING)


def measure(jobs: JobQueue) -> None:
    prometheus.instrument(jobs)


def trace(jobs: JobQueue) -> None:
    tracing.instrument(jobs, tracer_provider=TracerProvider())  # records all, and exports nothing


def drain(url: URL, jobs: int, hooks: tuple[Callable[[JobQueue], None], ...]) -> Metrics:
    app = App(url)
    for install in hooks:
        install(app.jobs)
    app.fill(app.noop, jobs)
    return {"jobs/s": app.drain_rate(jobs)}


def run(bench: Bench) -> None:
    live = bench.jobs(backlog.LIVE)
    sizes = f"{live:,} live, {live * backlog.FINISHED_PER_LIVE:,} finished"
    bench.compare("Looking at large tables", {sizes: partial(look, live=live)}, timeout=600)
    choices = {"no hooks": (), "log fields": (log,), "Prometheus": (measure,), "traces": (trace,)}
    bench.compare(
        "Drain with hooks, 100 slots",
        {name: partial(drain, jobs=bench.jobs(30_000), hooks=of) for name, of in choices.items()},
    )
