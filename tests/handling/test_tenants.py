"""A batch holds the jobs of one tenant, and shared statements never stand in for a tenant's own."""

from contextlib import nullcontext
from contextvars import ContextVar

import pytest
from sqlalchemy import event, text

from sqla_queue import AsyncContext, JobQueue, Limit
from sqla_queue.testing import drain
from tests.support.app import Job, Order

tenant = ContextVar("tenant", default=None)


def carry_tenant(jobs):
    @jobs.on_enqueue
    def remember(task, queue, headers):
        headers["traceparent"] = str(id(headers))
        if tenant.get():
            headers["tenant"] = tenant.get()

    @jobs.around
    def restore(ctx):  # it doesn't reset the variable, as many don't
        if "tenant" in ctx.headers:
            tenant.set(ctx.headers["tenant"])
        return nullcontext()


def enqueue_as(app, name, task, *args):
    token = tenant.set(name)
    app.enqueue(task, *args)
    tenant.reset(token)


def work(app, jobs, way):
    if way == "drain":
        with app.Session.begin() as session:
            drain(session, jobs)
    else:
        jobs.worker(burst=True, concurrency=1).run()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("way", ["worker", "drain"])
def test_a_batch_never_mixes_headers(app, way, is_async):
    calls = []
    carry_tenant(app.jobs)

    def store(names: list[str | None]):
        calls.append((tenant.get(), names))

    async def store_async(ctx: AsyncContext, names: list[str | None]):
        store(names)

    task = app.jobs.batch_task(store_async if is_async else store)
    for name in ["a", "b", None] * 2:
        enqueue_as(app, name, task, name)
    work(app, app.jobs, way)
    assert calls == [("a", ["a", "a"]), ("b", ["b", "b"]), (None, [None, None])]


@pytest.mark.parametrize("rule", ["fair_by", "limit"])
@pytest.mark.parametrize("way", ["worker", "drain"])
def test_a_batch_never_mixes_the_values_of_a_dividing_column(app, way, rule):
    jobs, calls = (
        JobQueue(Job, app.engine, fair_by=Job.tenant_id if rule == "fair_by" else None),
        [],
    )
    limit = {"limit": Limit(running=100, by=Job.tenant_id)} if rule == "limit" else {}

    @jobs.batch_task(**limit)
    def store(tenants: list[int]):
        calls.append(tenants)

    for number in [1, 2] * 3:
        app.enqueue(store.using(columns={"tenant_id": number}), number)
    work(app, jobs, way)
    assert sorted(calls) == [[1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize("on", ["after_begin", "begin", "checkout", "before_cursor_execute"])
def test_a_listener_that_sets_the_tenant_sets_it_for_each_jobs_own_write(app, on):
    app.sql("ALTER TABLE orders ADD written_by text")
    app.sql(
        "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " NEW.written_by = current_setting('app.tenant', true); RETURN NEW; END $$"
    )
    app.sql("CREATE TRIGGER stamp BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION stamp()")
    jobs = JobQueue(Job, app.Session)
    carry_tenant(jobs)

    @jobs.task
    def refund(order: Order):
        order.receipts += 1

    names = list("abcdefgh")
    with app.Session(expire_on_commit=False) as session:
        session.add_all(orders := [Order() for _ in names])
        session.commit()
    for name, order in zip(names, orders, strict=True):
        enqueue_as(app, name, refund, order)

    def enter(execute):
        if tenant.get():
            execute(f"SET LOCAL app.tenant = '{tenant.get()}'")

    target, listener = {
        "after_begin": (app.Session, lambda *a: enter(lambda sql: a[2].execute(text(sql)))),
        "begin": (app.engine, lambda c: enter(c.connection.cursor().execute)),
        "checkout": (app.engine, lambda raw, *_: enter(raw.cursor().execute)),
        "before_cursor_execute": (app.engine, lambda _, cursor, *__: enter(cursor.execute)),
    }[on]
    event.listen(target, on, listener)
    jobs.worker(burst=True).run()
    assert app.sql("SELECT written_by FROM orders ORDER BY id") == names
