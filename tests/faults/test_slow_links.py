"""Replies that are large or slow: they are not taken for silence, and their size is bounded."""

from contextlib import closing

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
