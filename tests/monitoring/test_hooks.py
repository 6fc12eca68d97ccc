"""Metrics, traces, logs and an application's own hooks, around a real worker."""

import asyncio
import io
import json
import logging
import re
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import IntegrityError

from sqla_queue import Abort, AsyncContext, Context, JobQueue, Snooze
from sqla_queue.jobs.headers import row_enqueue_hooks
from sqla_queue.monitoring import logs, prometheus, scrape, tracing
from sqla_queue.schema import columns_of
from sqla_queue.testing import drain
from tests.support.app import Email, Job, Order
from tests.support.waiting import PATIENCE


@pytest.fixture
def act(app):
    @app.jobs.task(queue="mail", backoff=60)
    def act(how: str):
        errors = {"failed": KeyError("x"), "dead": Abort("no"), "snoozed": Snooze(60)}
        if how in errors:
            raise errors[how]

    return act


@pytest.fixture
def registry():
    return CollectorRegistry()


def value(registry, name, table="jobs", **labels):
    return registry.get_sample_value(f"sqla_queue_{name}", {"table": table, **labels})


def test_a_scrape_reads_the_queue_and_its_server(app, act, registry):
    registry.register(prometheus.QueueCollector(app.jobs, app.emails))
    assert value(registry, "jobs", queue="mail", state="due") == 0
    app.enqueue_many(act, [{"how": how} for how in ("done", "done", "failed", "dead")])
    app.work()
    app.sql("INSERT INTO jobs (task, queue, run_at) VALUES ('x', 'a\"b', now() - interval '1h')")
    assert value(registry, "jobs", queue="mail", state="scheduled") == 1
    assert value(registry, "lag_seconds", queue='a"b') == pytest.approx(3600, abs=120)
    assert value(registry, "recent_per_second", outcome="failed") == 2 / 300
    assert value(registry, "wal_written_bytes_total", "emails") > 0
    assert 0 < value(registry, "connections") < value(registry, "connection_limit")
    assert b"# TYPE sqla_queue_wal_written_bytes_total counter" in generate_latest(registry)


def test_a_database_that_is_away_spoils_only_its_own_metrics(app, registry, tmp_path):
    away = JobQueue(Job, create_engine(f"postgresql+psycopg:///shop?host={tmp_path}"))
    registry.register(prometheus.QueueCollector(away, app.jobs))
    assert (value(registry, "up"), value(registry, "up", "jobs-2")) == (0, 1)


def test_the_example_alerts_use_metrics_that_exist():
    rules = (Path(__file__).parents[2] / "docs/alerts.yml").read_text()
    assert set() < set(re.findall(r"sqla_queue_(\w+)", rules)) <= set(scrape.MEANINGS)


def test_a_worker_counts_each_attempt_once_by_its_outcome(app, act, registry):
    @app.jobs.batch_task(size=4, max_attempts=1)
    def index(items: list[int]):
        assert 3 not in items

    for _ in range(2):
        prometheus.instrument(app.jobs, registry=registry)
    endings = ("done", "failed", "dead", "snoozed")
    app.enqueue_many(act, [{"how": how} for how in endings])
    app.enqueue_many(index, [{"item": number} for number in range(4)])
    app.work()
    of_act, of_index = {"queue": "mail", "task": "act"}, {"queue": "default", "task": "index"}
    assert [value(registry, "attempts_total", outcome=how, **of_act) for how in endings] == [1] * 4
    assert value(registry, "duration_seconds_count", **of_act) == 4
    assert value(registry, "attempts_total", outcome="done", **of_index) == 3
    assert value(registry, "attempts_total", outcome="dead", **of_index) == 1


def test_a_rerun_counts_as_interrupted_and_the_wait_is_measured_once(app, registry):
    prometheus.instrument(app.jobs, registry=registry)
    runs = []

    @app.jobs.task(name="count")
    def count(order: Order):
        order.receipts += 1
        runs.append(order.id)
        if len(runs) == 1:
            app.sql("UPDATE orders SET receipts = 10")

    app.sql("INSERT INTO orders VALUES (1, 'ada@example.com', 0)")
    with app.Session.begin() as session:
        session.enqueue(count, session.get(Order, 1))
    app.sql("UPDATE jobs SET run_at = now() - interval '100 s'")
    app.work()
    labels = {"queue": "default", "task": "count"}
    for how in ("interrupted", "done"):
        assert value(registry, "attempts_total", outcome=how, **labels) == 1
    waits = [value(registry, "wait_seconds_bucket", le=le, **labels) for le in ("60.0", "300.0")]
    assert waits == [0, 1]
    assert 0 < value(registry, "duration_seconds_sum", **labels) < 100


def test_a_job_that_is_handed_back_while_it_runs_counts_as_interrupted(app, registry):
    prometheus.instrument(app.jobs, registry=registry)
    has_started, may_end = threading.Event(), threading.Event()

    @app.jobs.task(name="linger")
    def linger():
        has_started.set()
        may_end.wait(PATIENCE)

    app.enqueue(linger)
    with app.jobs.worker() as worker:
        assert has_started.wait(PATIENCE)
        worker.stop(now=True)
    may_end.set()
    labels = {"queue": "default", "task": "linger"}
    assert value(registry, "attempts_total", outcome="interrupted", **labels) == 1


def test_drain_counts_attempts_too(app, act, registry):
    prometheus.instrument(app.jobs, registry=registry)
    with app.Session() as session:
        session.enqueue(act, "done")
        drain(session, app.jobs)
    assert value(registry, "attempts_total", outcome="done", queue="mail", task="act") == 1


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("shop").start_as_current_span

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def traces(app):
    traces = Traces()
    tracing.instrument(app.jobs, app.emails, tracer_provider=traces.provider)
    yield traces
    row_enqueue_hooks(columns_of(app.emails.model)).clear()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_trace_runs_from_the_request_into_the_handler(app, traces, is_async):
    def work():
        with traces.span("inside"):
            return baggage.get_baggage("plan")

    async def work_async():
        return work()

    task = app.jobs.task(name="work")(work_async if is_async else work)
    token = context.attach(baggage.set_baggage("plan", "gold"))
    with traces.span("request"):
        job_id = app.enqueue(task)
    context.detach(token)
    app.work()
    names = ("request", "create default", "process default", "inside")
    [request], [create], [process], [inside] = map(traces.named, names)
    parents = [span.parent.span_id for span in (create, process, inside)]
    assert parents == [span.context.span_id for span in (request, create, process)]
    assert (create.kind, process.kind) == (trace.SpanKind.PRODUCER, trace.SpanKind.CONSUMER)
    assert process.attributes["messaging.message.id"] == str(job_id)
    assert app.get(job_id).result == "gold"


def test_only_errors_mark_a_span_and_odd_headers_do_no_harm(app, act, traces):
    app.enqueue_many(act, [{"how": "failed"}, {"how": "snoozed"}, {"how": "done"}])
    app.sql("""UPDATE jobs SET headers = '{"traceparent": 5}' WHERE id = 2""")
    app.sql("UPDATE jobs SET headers = '[1]' WHERE id = 3")
    app.work()
    spans = {span.attributes["sqla_queue.outcome"]: span for span in traces.named("process mail")}
    assert {how: span.status.is_ok for how, span in spans.items()} == {
        "failed": False,
        "snoozed": True,
        "done": True,
    }
    assert spans["failed"].attributes["error.type"] == "KeyError"


@pytest.mark.parametrize("is_async", [False, True])
def test_each_step_that_runs_is_a_span_and_a_wait_is_no_error(
    app, traces, registry, caplog, is_async
):
    def charge():
        with traces.span("bank"):
            pass

    def ship(attempt):
        if attempt == 1:
            raise ConnectionError("No route to amqp://ada:hunter2@broker")

    def checkout(ctx: Context):
        ctx.step("charge", charge)
        ctx.wait_for("approved", str, timeout=3600)
        ctx.step("ship", ship, ctx.attempt)

    async def checkout_async(ctx: AsyncContext):
        await ctx.step("charge", charge)
        await ctx.wait_for("approved", str, timeout=3600)
        await ctx.step("ship", ship, ctx.attempt)

    prometheus.instrument(app.jobs, registry=registry)
    task = app.jobs.task(name="checkout", backoff=0)(checkout_async if is_async else checkout)
    job_id = app.enqueue(task)
    app.work()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with app.Session.begin() as session:
        app.jobs.send(session, "approved", "yes", to=job_id)
    app.work()

    runs, endings = traces.named("process default"), ["snoozed", "failed", "done"]
    assert [run.attributes["sqla_queue.outcome"] for run in runs] == endings
    assert [run.status.is_ok for run in runs] == [True, False, True]
    spans = traces.exporter.get_finished_spans()
    assert [
        [(s.name, s.status.is_ok) for s in spans if s.parent == run.context] for run in runs
    ] == [
        [("step charge", True), ("wait_for approved", True)],
        [("wait_for approved", True), ("step ship", False)],
        [("step ship", True)],
    ]
    assert [span.parent for span in traces.named("bank")] == [
        traces.named("step charge")[0].context
    ]
    assert len({span.context.trace_id for span in spans}) == 1
    assert "hunter2" not in "".join(span.to_json() for span in spans)
    labels = {"queue": "default", "task": "checkout"}
    assert [value(registry, "attempts_total", outcome=how, **labels) for how in endings] == [1] * 3


def test_a_password_in_an_error_reaches_neither_span_nor_json_log(app, traces, caplog):
    url = "amqp://ada:hunter2@broker"

    @app.jobs.task(max_attempts=1)
    def connect():
        raise ConnectionError(f"No route to {url}")

    app.enqueue(connect)
    app.work()
    [span] = traces.named("process default")
    assert span.events[0].attributes["exception.message"] == "No route to amqp://ada:***@broker"
    logged = "".join(map(logs.JsonFormatter().format, caplog.records))
    assert "ada:***@broker" in logged
    assert "hunter2" not in span.to_json() + logged


def test_a_batch_links_to_each_of_its_origins(app, traces):
    @app.jobs.batch_task(size=2)
    def index(items: list[int]): ...

    for number in range(2):
        app.enqueue(index, number)
    app.work()
    [process] = traces.named("process default")
    created = {span.context.span_id for span in traces.named("create default")}
    assert (process.parent, {link.context.span_id for link in process.links}) == (None, created)


def test_a_row_carries_its_trace_too(app, traces):
    @app.emails.handler
    def deliver(email: Email): ...

    with app.Session.begin() as session:
        session.enqueue(Email())
    app.emails.worker(burst=True).run()
    [create], [process] = traces.named("create default"), traces.named("process default")
    assert process.parent.span_id == create.context.span_id


def test_records_carry_the_fields_of_the_job_that_made_them(app, caplog):
    caplog.set_level(logging.INFO)
    handler = logging.StreamHandler(stream := io.StringIO())
    handler.addFilter(logs.JobFields())
    handler.setFormatter(logs.JsonFormatter())
    logger = logging.Logger("shop")
    logger.addHandler(handler)
    logs.instrument(app.jobs)
    both_running = asyncio.Barrier(2)

    @app.jobs.task(queue="mail")
    async def send(number: int):
        await both_running.wait()
        logger.warning("%d", number, extra={"order": number})

    app.enqueue_many(send, [{"number": 1}, {"number": 2}])
    app.work()
    logger.warning("0")
    entries = {entry["message"]: entry for entry in map(json.loads, stream.getvalue().splitlines())}
    assert [entries[number].get("job_id") for number in "012"] == [None, 1, 2]
    assert [entries["2"][name] for name in ("task", "queue", "order")] == ["send", "mail", 2]
    assert sorted(r.job_id for r in caplog.records if hasattr(r, "duration")) == [1, 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_hooks_carry_a_tenant_to_the_handler_and_no_further(app, is_async):
    tenant = ContextVar("tenant", default=None)

    @app.jobs.on_enqueue
    def remember(task, queue, headers):
        if tenant.get():
            headers["tenant"] = tenant.get()

    @app.jobs.around
    @contextmanager
    def restore(ctx):
        token = tenant.set(ctx.headers.get("tenant"))
        try:
            yield
        finally:
            tenant.reset(token)

    async def whose_async():
        return tenant.get()

    task = app.jobs.task(name="whose")(whose_async if is_async else lambda: tenant.get())
    ids = []
    for name in ("ada", "bob", None):
        tenant.set(name)
        ids.append(app.enqueue(task))
    app.work(concurrency=1)
    assert [app.get(job_id).result for job_id in ids] == ["ada", "bob", None]


def test_a_hook_can_prepare_the_handlers_session(app):
    @app.jobs.around
    @contextmanager
    def as_tenant(ctx):
        ctx.session.execute(text("SELECT set_config('shop.tenant', '7', true)"))
        yield

    @app.jobs.task
    def whose(ctx: Context):
        return ctx.session.scalar(text("SELECT current_setting('shop.tenant')"))

    job_id = app.enqueue(whose)
    app.work()
    assert app.get(job_id).result == "7"


def test_an_error_reporter_sees_the_handlers_errors_and_the_commits(app, act):
    reported = {}

    @app.jobs.around
    @contextmanager
    def report(ctx):
        try:
            yield
        except Exception as error:
            reported[ctx.task] = type(error)  # and swallowed, which must not make the job done

    @app.jobs.task(backoff=60)
    def collide(ctx: Context):
        ctx.session.add(Order(id=1))

    app.sql("INSERT INTO orders VALUES (1, 'ada@example.com', 0)")
    app.enqueue(act, "failed")
    app.enqueue(collide)
    app.work()
    assert reported == {"act": KeyError, "collide": IntegrityError}
    assert app.counts() == {"pending": 2}
