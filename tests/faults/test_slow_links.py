"""Replies that are large or slow: they are not taken for silence, and their size is bounded."""

import threading
from contextlib import closing

import pytest
from sqlalchemy import create_engine, text

from sqla_queue import Context
from sqla_queue.connections import stalls
from sqla_queue.connections.service_connection import ServiceConnection
from tests.support.waiting import wait_until


def test_reply_that_is_still_arriving_outlasts_the_deadline(app, proxy):
    with closing(ServiceConnection(create_engine(proxy.url), "test", timeout=0.3)) as database:
        database.ping()
        proxy.throttle(100_000)
        with database.statement() as connection:
            assert len(connection.scalar(text("SELECT repeat('x', 200000)"))) == 200_000


def test_handlers_reply_that_is_still_arriving_is_not_cut(app, make_queue, proxy, monkeypatch):
    monkeypatch.setattr(stalls, "_LOOKS", 1)
    jobs, sizes = make_queue(proxy.url), []

    @jobs.task
    def download(ctx: Context):
        sizes.append(None)
        sizes.append(len(ctx.session.scalar(text("SELECT repeat('x', 200000)"))))

    app.sql("INSERT INTO jobs (task) VALUES ('download')")
    proxy.throttle(100_000)
    with jobs.worker():
        wait_until(lambda: len(sizes) > 1)
    assert sizes == [None, 200_000]


def insert_large(app, task, count, size):
    """These payloads compress to nearly nothing, so their stored size would mislead."""
    app.sql(
        "INSERT INTO jobs (task, payload) SELECT :task,"
        " jsonb_build_object('body', repeat('x', :size)) FROM generate_series(1, :count)",
        task=task,
        size=size,
        count=count,
    )


@pytest.mark.slow
def test_large_batch_gets_through_a_slow_link(app, make_queue, proxy, caplog):
    jobs, sizes = make_queue(proxy.url), []

    @jobs.batch_task(size=1000)
    def store(items: list[str]):
        sizes.append(len(items))

    app.enqueue_many(store, [{"item": "x" * 60_000}] * 1000)
    proxy.throttle(100e6 / 8)
    with jobs.worker():
        wait_until(lambda: app.counts() == {"done": 1000})
    assert sum(sizes) == 1000
    assert 100 < max(sizes) < 300
    assert "no answer" not in caplog.text


def test_payloads_in_flight_stay_within_the_budget_and_a_larger_one_still_runs(app):
    may_end, started = threading.Event(), []

    @app.jobs.task
    def hold(body: str):
        started.append(len(body))
        may_end.wait()

    insert_large(app, "hold", 30, 100_000)
    insert_large(app, "hold", 1, 900_000)
    with app.jobs.worker(concurrency=50, payload_budget=450_000, lease=6):
        # By the first renewal, the worker has long had the time to claim more.
        renewed = "SELECT id FROM jobs WHERE lease_expires_at > started_at + interval '6.5 s'"
        wait_until(lambda: app.sql(renewed))
        counts = app.counts()
        may_end.set()
        wait_until(lambda: app.counts() == {"done": 31})
    assert counts == {"processing": 5, "pending": 26}
    assert 900_000 in started
