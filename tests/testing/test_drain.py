"""What applications test their jobs with."""

import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import pytest
from sqlalchemy import event, select, text

from sqla_queue import ArgumentError, AsyncContext, Context, JobQueue, Snooze
from sqla_queue.testing import assert_enqueued, assert_not_enqueued, drain, enqueued
from tests.support.app import Effect, Email, Job, Order


@pytest.fixture
def session(app):
    with app.Session() as session:
        yield session
    assert app.sql("SELECT count(*) FROM effects UNION SELECT count(*) FROM jobs_history") == [0]


def effects(session):
    return session.scalars(select(Effect.number).order_by(Effect.id)).all()


def test_assertions_match_some_of_the_arguments(app, session):
    @app.jobs.task
    def refund(order: Order, amount: Decimal, note: str = ""): ...

    session.add_all([order := Order(), other := Order()])
    assert_not_enqueued(session, refund)
    session.enqueue(refund.using(queue="billing"), order, Decimal("1.5"))
    assert assert_enqueued(session, refund, order, note="").queue == "billing"
    assert len(enqueued(session, refund, amount=Decimal("1.50"))) == 1
    with pytest.raises(AssertionError, match=r"Its jobs: \{'order': 1, 'amount': '1.5'\}"):
        assert_enqueued(session, refund, order=other)
    with pytest.raises(AssertionError, match="are enqueued"):
        assert_not_enqueued(session, refund, order)
    with pytest.raises(ArgumentError, match="'amuont'"):
        assert_not_enqueued(session, refund, amuont=1)


def test_every_kind_of_job_runs_in_the_tests_transaction(app, session):
    @app.jobs.task
    def first(ctx: Context, order: Order):
        order.receipts += 1
        parts = ctx.session.enqueue_many(batch, [{"item": 1}, {"item": 2}])
        ctx.session.enqueue(last.using(after=parts))
        ctx.session.enqueue(Email())

    @app.jobs.batch_task
    def batch(ctx: Context, numbers: list[int]):
        ctx.session.add(Effect(number=sum(numbers)))

    @app.jobs.task
    async def last(ctx: AsyncContext):
        ctx.session.add(Effect(number=len(await ctx.parent_results())))

    @app.emails.handler
    def deliver(email: Email):
        email.status = "sent"

    session.add(order := Order())
    session.enqueue(first, order)
    ran = drain(session, app.jobs, app.emails)
    assert [job.task for job in ran] == ["first", "Email", "batch", "batch", "last"]
    assert {job.status for job in ran} == {"done"}
    assert (order.receipts, effects(session), session.get(Email, 1).status) == (1, [3, 2], "sent")


def test_error_is_recorded_undone_and_raised(app, session):
    @app.jobs.task
    def broken(ctx: Context):
        ctx.session.add(Effect(number=1))
        ctx.session.execute(select(1 / select(0).scalar_subquery()))

    session.add(Effect(number=0))
    handle = session.enqueue(broken)
    with pytest.raises(Exception, match="division by zero"):
        drain(session, app.jobs)
    assert (app.jobs.get(session, handle).attempts, effects(session)) == (1, [0])


def test_advancing_passes_delays_and_backoff_in_order(app, session):
    @app.jobs.task(backoff=timedelta(minutes=25), max_attempts=3)
    def broken():
        raise ValueError

    @app.jobs.task
    def later(): ...

    session.enqueue(broken)
    session.enqueue(later.using(delay=timedelta(minutes=40)))

    def after(minutes):
        ran = drain(session, app.jobs, advance=timedelta(minutes=minutes), raise_errors=False)
        return [(job.task, job.status) for job in ran]

    assert after(0) == [("broken", "pending")]
    assert after(20) == []
    assert after(40) == [("broken", "pending"), ("later", "done"), ("broken", "dead")]


def test_job_that_never_ends_is_reported(app, session):
    @app.jobs.task
    def restless():
        raise Snooze(0)

    session.enqueue(restless)
    with pytest.raises(AssertionError, match="Still draining after 5 runs"):
        drain(session, app.jobs, max_runs=5)


def test_handlers_get_the_applications_session_events(app, session):
    jobs = JobQueue(Job, app.Session)
    event.listen(app.Session, "transient_to_pending", lambda _, row: setattr(row, "number", 7))
    session.enqueue(jobs.task(name="add")(lambda ctx: ctx.session.add(Effect(number=1))))
    drain(session, jobs)
    assert effects(session) == [7]


async def test_async_session_runs_both_kinds_of_handler(app, async_app):
    @async_app.jobs.task
    async def awaited(ctx: AsyncContext, order: Order):
        order.receipts += 1
        ctx.session.enqueue(called, order)

    @async_app.jobs.task
    def called(order: Order):
        order.receipts += 10

    async with async_app.Session() as session:
        session.add(order := Order())
        session.enqueue(awaited, order)
        await assert_enqueued(session, awaited, order)
        await drain(session, async_app.jobs)
        assert order.receipts == 11
    assert app.sql("SELECT count(*) FROM orders") == [0]


def test_fixtures_come_with_the_package(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('again', range(2))\n"
        "def test_rolled_back(postgres_connection, again):\n"
        "    postgres_connection.exec_driver_sql('CREATE TABLE once ()')\n"
    )
    command = [sys.executable, "-m", "pytest", "-q"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in run.stdout, run.stdout


def test_free_retries_run_out_as_in_a_worker(app):
    @app.jobs.task(max_attempts=1)
    def conflict(ctx):
        ctx.session.execute(text("DO $$ BEGIN RAISE serialization_failure; END $$"))

    with app.Session.begin() as session:
        session.enqueue(conflict)
        ran = drain(session, app.jobs, advance=60, raise_errors=False, max_runs=10)
    assert [job.status for job in ran] == ["pending"] * 5 + ["dead"]
