"""What a handler does to its connection stays with its job, and waiting for one costs nothing."""

import threading

import pytest
from sqlalchemy import event, select, text, update
from sqlalchemy.orm import Session

from sqla_queue import Locked, enqueue
from tests.support.app import Effect, Order
from tests.support.waiting import wait_until

DONE = ("done", 1, None)
STATE = """
    SELECT concat_ws(' ', current_user, current_setting('search_path'), current_setting('timezone'),
        current_setting('statement_timeout'), current_setting('transaction_read_only'),
        nullif(current_setting('app.tenant', true), ''), current_setting('app.region', true))
"""
SETTINGS = [
    "SET LOCAL search_path = nowhere",
    "SET search_path TO nowhere",
    "SET LOCAL ROLE pg_monitor",
    "set role pg_monitor",
    "SET TIME ZONE 'Asia/Tokyo'",
    "SET SESSION statement_timeout = 12345",
    "SET app.tenant = 7",
    "SELECT set_config('app.tenant', '7', false)",
    "-- for this tenant\n SET app.tenant = 7",
    "SELECT 'not SQL; set port = 1'",
    "UPDATE orders\n SET email = 'a'",
    "SET TRANSACTION READ ONLY",
    "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
]


@pytest.mark.parametrize("sets_up", [False, True], ids=["plain", "connect listener"])
def test_settings_neither_fail_the_job_nor_reach_the_next(shop, sets_up):
    engine = shop.connect(pool_size=1, max_overflow=0)

    def set_region(connection, _):
        connection.cursor().execute("SET app.region = 'eu'")
        connection.commit()

    if sets_up and not shop.is_pooled:
        event.listen(engine, "connect", set_region)

    @shop.task(max_attempts=1)
    def work(ctx, setting: str):
        before = ctx.session.scalar(text(STATE))
        ctx.session.add(Effect(number=1))
        ctx.session.flush()
        ctx.session.execute(text(setting))
        return before

    jobs = shop.enqueue_many(work, [{"setting": setting} for setting in [*SETTINGS, "SELECT 1"]])
    shop.work(concurrency=1)
    assert [shop.outcome(job) for job in jobs] == [DONE] * len(jobs)
    [state] = {shop.get(job).result for job in jobs}
    assert state.endswith("eu") == (sets_up and not shop.is_pooled)
    assert len(shop.effects()) == len(jobs)


def test_what_a_function_sets_or_a_session_lock_does_not_carry_over(app):
    app.sql(
        "CREATE FUNCTION enter() RETURNS text"
        " AS $$ SELECT set_config('app.tenant', '7', false) $$ LANGUAGE sql"
    )

    @app.jobs.task
    def work(ctx, statement: str):
        return ctx.session.scalar(text(statement))

    locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    statements = [
        "SELECT enter()",
        "SELECT current_setting('app.tenant')",
        "SELECT pg_try_advisory_lock(1)",
        locks,
    ]
    jobs = app.enqueue_many(work, [{"statement": each} for each in statements])
    app.work(concurrency=1)
    assert [app.get(job).result for job in jobs] == ["7", "", True, 0]


def test_a_handler_in_another_schema_writes_there_and_still_enqueues(shop):
    shop.sql("CREATE SCHEMA tenant")
    shop.sql("CREATE TABLE tenant.effects (LIKE effects INCLUDING ALL)")

    @shop.task(max_attempts=1)
    def work(ctx, again: bool):
        ctx.session.execute(text("SET LOCAL search_path = tenant"))
        ctx.session.add(Effect(number=1))
        if again:
            enqueue(ctx.session, work, False)

    shop.enqueue(work, True)
    shop.work()
    assert (shop.sql("SELECT number FROM tenant.effects"), shop.effects()) == ([1, 1], [])


def test_a_transaction_that_is_read_only_from_its_start_is_done(shop):
    @shop.task(max_attempts=1)
    def report(ctx, by_option: bool):
        if by_option:
            ctx.session.connection(execution_options={"postgresql_readonly": True})
        else:
            ctx.session.execute(text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY"))
        return ctx.session.scalar(text("SHOW transaction_read_only"))

    jobs = shop.enqueue_many(report, [{"by_option": False}, {"by_option": True}])
    shop.work()
    assert [shop.get(job).result for job in jobs] == ["on", "on"]


def test_waiting_for_the_pool_costs_nothing_and_is_reported(shop):
    shop.connect(pool_size=1, max_overflow=0, pool_timeout=0.2)
    problems, runs = [], []

    @shop.task
    def hog(ctx):
        runs.append(ctx.session.scalar(select(0)))
        shop.pause_until(lambda: problems)

    @shop.task(timeout=0.8, max_attempts=1)
    def quick(ctx):
        runs.append(1)
        ctx.session.execute(select(1))

    shop.enqueue(hog)
    with shop.jobs.worker() as worker:
        wait_until(lambda: runs)
        jobs = shop.enqueue_many(quick, [{}] * 3)
        problems += wait_until(lambda: worker.health().problems)
        wait_until(lambda: shop.counts().keys() <= {"done", "dead"})
        assert worker.health()
    assert "raise the engine's pool_size" in problems[0]
    assert ([shop.outcome(job) for job in jobs], runs) == ([DONE] * 3, [0, 1, 1, 1])


@pytest.mark.parametrize("cancels", [False, True])
def test_a_job_with_a_snapshot_shows_progress_and_can_be_cancelled(shop, cancels):
    shop.connect(isolation_level="REPEATABLE READ")
    go_on, runs = threading.Event(), []

    @shop.task
    def work(ctx):
        runs.append(1)
        ctx.session.add(Effect(number=1))
        ctx.session.flush()
        ctx.progress(1, 2)
        shop.pause_until(lambda: go_on.is_set() or ctx.cancelled)

    job = shop.enqueue(work)
    with shop.jobs.worker(lease=1):
        assert wait_until(lambda: shop.get(job).progress)["done"] == 1
        wait_until(lambda: shop.sql("SELECT lease_expires_at < now() FROM jobs")[0])
        with shop.Session.begin() as session:
            assert shop.jobs.find(session).jobs[0].progress["done"] == 1
            assert not cancels or shop.jobs.cancel(session, job) == 1
        go_on.set()
        wait_until(lambda: shop.counts() == {"cancelled" if cancels else "done": 1})
    assert (runs, shop.effects()) == ([1], [] if cancels else [1])


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_handler_that_waits_for_itself_fails_with_the_cause(shop, is_locked):
    @shop.task(max_attempts=1)
    def work(ctx, order: Locked[Order] if is_locked else Order):
        if not is_locked:
            order.receipts += 1
            ctx.session.flush()
        with Session(getattr(shop.bind, "sync_engine", shop.bind)) as second:
            second.execute(update(Order).values(email="second"))
            second.commit()

    job = shop.enqueue(work, shop.orders()[0])
    shop.work()
    assert "TransactionError: The handler waited for itself" in shop.get(job).last_error
    assert shop.sql("SELECT receipts || email FROM orders") == ["0someone@example.com"]


def test_the_applications_own_connections_are_left_as_they_are(app):
    name = "SELECT current_setting('application_name')"

    @app.jobs.task
    def work(ctx):
        return [app.sql(name)[0], ctx.session.scalar(text(name)).split()[1]]

    job = app.enqueue(work)
    app.engine.dispose()
    app.work()
    assert (app.get(job).result, app.sql(name)) == (["", "handler"], [""])
