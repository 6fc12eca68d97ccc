"""`shop` runs each test's handlers as `def` and as `async def`, on every driver, and pooled."""

import asyncio
import inspect
import time
from functools import wraps

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_only

from sqla_queue import AsyncContext, JobQueue
from tests.support.app import ASYNC_DRIVER, SYNC_DRIVER, App, Base, Job, Order
from tests.support.databases import scratch_database
from tests.support.pgbouncer import needs_pgbouncer, pooled_server, through_pooler
from tests.support.waiting import PATIENCE

slow = pytest.mark.slow
WAYS = [
    pytest.param((SYNC_DRIVER, False, False), id="def"),
    pytest.param(("asyncpg", True, False), id="async-asyncpg"),
    pytest.param((ASYNC_DRIVER, True, True), id="async-pooled", marks=needs_pgbouncer),
    pytest.param(("psycopg2", False, False), id="def-psycopg2", marks=slow),
    pytest.param(("psycopg", True, False), id="async-psycopg", marks=slow),
    pytest.param(("psycopg", False, True), id="def-pooled", marks=[slow, needs_pgbouncer]),
    pytest.param(("asyncpg", True, True), id="asyncpg-pooled", marks=[slow, needs_pgbouncer]),
]


class SyncView:
    """An `AsyncContext` as code under `run_sync` would use it."""

    def __init__(self, ctx):
        self._ctx, self.session = ctx, ctx.session.sync_session

    def __getattr__(self, name):
        return getattr(self._ctx, name)


class Shop(App):
    """The tests read and enqueue as `App` does. Workers use the engine under test."""

    def __init__(self, url, driver, is_async, is_pooled):
        super().__init__(url)
        self.is_async, self.is_pooled = is_async, is_pooled
        address = through_pooler(url) if is_pooled else url
        self._address = address.set(drivername=f"postgresql+{driver}")
        self.connect()

    def connect(self, **options):
        """Start over with another engine, and return its synchronous side."""
        engine = (create_async_engine if self.is_async else create_engine)(self._address, **options)
        self.bind, self.jobs = engine, JobQueue(Job, engine)
        return getattr(engine, "sync_engine", engine)

    def handler(self, function):
        """The function, which takes `ctx` first, as this shop's kind of handler."""
        if not self.is_async:
            return function

        @wraps(function)
        async def awaited(ctx, **arguments):
            return await ctx.session.run_sync(lambda _: function(SyncView(ctx), **arguments))

        first, *others = inspect.signature(function).parameters.values()
        awaited.__signature__ = inspect.Signature([first.replace(annotation=AsyncContext), *others])
        return awaited

    def task(self, function=None, **options):
        if function is None:
            return lambda function: self.task(function, **options)
        return self.jobs.task(**options)(self.handler(function))

    def pause_until(self, condition):
        """`wait_until` for a handler, which must not block the event loop."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            await_only(asyncio.sleep(0.01)) if self.is_async else time.sleep(0.01)

    def orders(self, count=1):
        with self.Session(expire_on_commit=False) as session:
            session.add_all(orders := [Order() for _ in range(count)])
            session.commit()
        return orders

    def receipts(self):
        return self.sql("SELECT receipts FROM orders ORDER BY id")

    def outcome(self, job_id):
        job = self.get(job_id)
        return job.status, job.attempts, job.last_error


@pytest.fixture(scope="session")
def pooled_server_url():
    with pooled_server(backends=20) as server:
        yield server.url


@pytest.fixture(params=WAYS)
def shop(request):
    server = request.getfixturevalue("pooled_server_url" if request.param[2] else "server_url")
    with scratch_database(server) as url:
        shop = Shop(url, *request.param)
        Base.metadata.create_all(shop.engine)
        yield shop
        shop.engine.dispose()
