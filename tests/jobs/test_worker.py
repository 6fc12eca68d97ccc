"""Working jobs, from enqueue to history."""

import asyncio
import contextvars
import threading
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event, select
from tenacity import wait_chain, wait_fixed

from sqla_queue import Abort, AsyncContext, Context, DefinitionError, Snooze
from tests.support.app import Effect, Email, Job, Order
from tests.support.waiting import eventually, wait_until


def test_job_commits_with_its_order_and_its_handlers_writes(app):
    @app.jobs.task(queue="mail")
    def send_receipt(ctx: Context, order: Order) -> str:
        order.receipts += 1
        return f"{order.email} on attempt {ctx.attempt}"

    with app.Session.begin() as session:
        order = Order(email="ada@example.com")
        session.add(order)
        handle = session.enqueue(send_receipt, order=order)
    app.work(name="first")

    job = app.get(handle.id)
    assert (job.status, job.attempts, job.claimed_by) == ("done", 1, "first")
    assert job.result == "ada@example.com on attempt 1"
    assert app.sql("SELECT receipts FROM orders") == [1]
    assert app.sql("SELECT count(*) FROM jobs") == [0]


@pytest.mark.parametrize("slots", [1, 7, 500])
def test_each_job_runs_once(app, slots):
    seen = []

    @app.jobs.task
    def in_thread(number: int):
        seen.append(number)

    @app.jobs.task
    async def on_loop(number: int):
        seen.append(number)

    app.enqueue_many(in_thread, ({"number": n} for n in range(300)))
    app.enqueue_many(on_loop, ({"number": n} for n in range(300, 600)))
    app.work(concurrency=slots)
    assert sorted(seen) == list(range(600))
    assert app.counts() == {"done": 600}


def test_order_is_priority_then_due_time(app):
    seen = []

    @app.jobs.task
    def note(name: str):
        seen.append(name)

    earlier = datetime.now(UTC) - timedelta(hours=1)
    with app.Session.begin() as session:
        session.enqueue(note.using(priority=-1), "low")
        session.enqueue(note, "second")
        session.enqueue(note, "third")
        session.enqueue(note.using(run_at=earlier), "first")
        session.enqueue(note.using(priority=5, queue="other"), "urgent")
        session.enqueue(note.using(priority=9, delay=3600), "not yet")
    app.work(concurrency=1)
    assert seen == ["urgent", "first", "second", "third", "low"]


def test_urgent_job_from_a_handler_overtakes_the_backlog(app):
    seen = []

    @app.jobs.task
    def note(ctx: Context, number: int):
        seen.append(number)
        if number == 5:
            ctx.session.enqueue(note.using(priority=1), -1)

    app.enqueue_many(note, ({"number": n} for n in range(10)))
    app.work(concurrency=1)
    assert seen == [0, 1, 2, 3, 4, 5, -1, 6, 7, 8, 9]


def test_worker_takes_only_its_queues_and_its_tasks(app):
    @app.jobs.task
    def known(): ...

    mail, other = app.enqueue(known.using(queue="mail")), app.enqueue(known)
    (unknown,) = app.sql("INSERT INTO jobs (task, queue) VALUES ('newer', 'mail') RETURNING id")
    app.work(queues=["mail"])
    assert [app.get(job).status for job in (mail, other, unknown)] == ["done", "pending", "pending"]
    assert app.get(unknown).attempts == 0


def test_names_with_quotes_and_placeholders_stay_text(app):
    name = "o'brien \\ 100% %(x)s :y $1 ü"

    @app.jobs.task(name=name, queue=name)
    def odd(): ...

    job = app.enqueue(odd)
    app.work(queues=name)
    assert (app.get(job).status, app.get(job).queue) == ("done", name)


def test_jobs_from_the_orm_and_from_plain_sql_run(app):
    @app.jobs.task(max_attempts=1)
    def divide(by: int = 2) -> float:
        return 1 / by

    with app.Session.begin() as session:
        session.add(Job(task="divide", payload={"by": 4}))
    app.sql("""INSERT INTO jobs (task, payload) VALUES ('divide', '{}'), ('divide', '{"by": 0}')""")
    app.work()
    assert [app.get(job).result for job in (1, 2)] == [0.25, 0.5]
    assert app.get(3).status == "dead"


def test_claims_no_more_than_it_can_start(app):
    started, may_finish = [], threading.Event()

    @app.jobs.task
    def block():
        started.append(None)
        may_finish.wait()

    app.enqueue_many(block, [{}] * 10)
    with app.jobs.worker(concurrency=3, burst=True):
        wait_until(lambda: len(started) == 3)
        counts = app.counts()
        transactions = app.sql(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'sqla_queue claimer' "
            "AND datname = current_database() AND state = 'idle in transaction'"
        )
        may_finish.set()
    assert counts == {"processing": 3, "pending": 7}
    assert transactions == [0]
    assert app.counts() == {"done": 10}


def test_failure_is_retried_and_earlier_errors_are_kept(app):
    @app.jobs.task(max_attempts=3, backoff=0)
    def flaky(ctx: Context):
        ctx.session.add(Effect(number=ctx.attempt))
        ctx.session.flush()
        if ctx.attempt < 3:
            raise ValueError(f"try {ctx.attempt}")

    job_id = app.enqueue(flaky)
    app.work()
    job = app.get(job_id)
    assert (job.status, job.attempts) == ("done", 3)
    assert [error.error for error in job.errors] == ["ValueError: try 1", "ValueError: try 2"]
    assert "in flaky" in job.errors[0].traceback
    assert app.effects() == [3]


def test_job_out_of_attempts_is_dead_and_stays(app):
    @app.jobs.task(max_attempts=30, backoff=0)
    def broken(ctx):
        raise ValueError(ctx.attempt)

    job_id = app.enqueue(broken.using(max_attempts=25))
    app.work()
    job = app.get(job_id)
    assert (job.status, job.attempts, job.last_error) == ("dead", 25, "ValueError: 25")
    assert [error.attempt for error in job.errors] == list(range(6, 26))
    assert app.sql("SELECT count(*) FROM jobs") == [1]


def test_backoff_takes_a_tenacity_strategy(app):
    @app.jobs.task(backoff=wait_chain(wait_fixed(0), wait_fixed(3600)))
    def broken():
        raise ValueError

    job_id = app.enqueue(broken)
    app.work()
    job = app.get(job_id)
    assert (job.status, job.attempts) == ("pending", 2)
    assert timedelta(minutes=59) < job.run_at - job.started_at < timedelta(minutes=61)


def test_snooze_costs_no_attempt_and_abort_costs_them_all(app):
    attempts = []

    @app.jobs.task(max_attempts=1)
    def sleepy(ctx: Context):
        attempts.append(ctx.attempt)
        raise Snooze(0 if len(attempts) < 3 else timedelta(hours=1))

    @app.jobs.task
    def hopeless():
        raise Abort("no such address")

    snoozed, aborted = app.enqueue(sleepy), app.enqueue(hopeless)
    app.work()
    assert attempts == [1, 1, 1]
    assert (app.get(snoozed).status, app.get(snoozed).attempts) == ("pending", 0)
    assert (app.get(aborted).status, app.get(aborted).attempts) == ("dead", 1)
    assert "no such address" in app.get(aborted).last_error


def test_delayed_job_runs_once_due(app):
    @app.jobs.task
    def later(): ...

    with app.jobs.worker():
        job_id = app.enqueue(later.using(delay=0.3))
        wait_until(lambda: app.get(job_id).status == "done")
    job = app.get(job_id)
    assert job.started_at - job.enqueued_at >= timedelta(seconds=0.3)


def test_notification_wakes_a_worker_that_would_not_poll(app, monkeypatch):
    monkeypatch.setattr("sqla_queue.worker.pacing.FIRST_POLL", 3600)
    monkeypatch.setattr("sqla_queue.worker.pacing.LAST_POLL", 3600)

    @app.jobs.task
    def quick(): ...

    with app.jobs.worker():
        for _ in range(3):
            job = app.enqueue(quick)
            wait_until(lambda job=job: app.get(job).status == "done")
    assert app.counts() == {"done": 3}


def test_job_added_through_the_orm_is_announced(app):
    statements = []
    event.listen(app.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    with app.Session.begin() as session:
        session.add(Job(task="quick"))
    assert "pg_notify" in "".join(statements)


def test_polling_finds_a_job_that_nobody_announced(app):
    @app.jobs.task
    def quick(): ...

    with app.jobs.worker():
        for _ in range(2):
            (job,) = app.sql("INSERT INTO jobs (task) VALUES ('quick') RETURNING id")
            wait_until(lambda job=job: app.get(job).status == "done")
    assert app.counts() == {"done": 2}


def test_stop_lets_running_jobs_finish_and_claims_no_more(app):
    started, may_finish = threading.Event(), threading.Event()

    @app.jobs.task
    def slow():
        started.set()
        may_finish.wait()

    app.enqueue_many(slow, [{}] * 3)
    with app.jobs.worker(concurrency=1) as worker:
        started.wait()
        worker.stop()
        may_finish.set()
    assert app.counts() == {"done": 1, "pending": 2}


def test_jobs_that_outlast_the_grace_period_are_handed_back(app):
    started, noticed = [], []

    @app.jobs.task
    def in_thread(ctx: Context):
        ctx.session.add(Effect(number=1))
        started.append(None)
        wait_until(lambda: ctx.cancelled)
        noticed.append(None)

    @app.jobs.task
    async def on_loop():
        started.append(None)
        try:
            await asyncio.Event().wait()
        finally:
            noticed.append(None)

    jobs = [app.enqueue(in_thread), app.enqueue(on_loop)]
    with app.jobs.worker(grace=0.1):
        wait_until(lambda: len(started) == 2)
    wait_until(lambda: len(noticed) == 2)
    assert [(app.get(job).status, app.get(job).attempts) for job in jobs] == [("pending", 0)] * 2
    assert app.effects() == []


def test_context_variables_do_not_leak_between_jobs(app):
    tenant = contextvars.ContextVar("tenant", default=None)
    seen = []

    @app.jobs.task
    def switch():
        seen.append(tenant.get())
        tenant.set("acme")

    app.enqueue_many(switch, [{}] * 3)
    app.work(concurrency=1)
    assert seen == [None] * 3


def test_async_handler_gets_a_session_from_a_sync_engine(app):
    @app.jobs.task
    async def count(ctx: AsyncContext, order: Order):
        order.receipts += 1
        return len((await ctx.session.scalars(select(Order))).all())

    with app.Session.begin() as session:
        session.add(order := Order())
        handle = session.enqueue(count, order)
    app.work()
    assert app.get(handle.id).result == 1
    assert app.sql("SELECT receipts FROM orders") == [1]


async def test_async_application_runs_both_kinds_of_handler(app, async_app):
    loops = []

    @async_app.jobs.task
    async def first(ctx: AsyncContext, number: int):
        loops.append(asyncio.get_running_loop())
        ctx.session.add(Effect(number=number))
        ctx.session.enqueue(second, number + 10)

    @async_app.jobs.task
    def second(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    async with async_app.jobs.worker():
        async with async_app.Session.begin() as session:
            handle = session.enqueue(first, 1)
            await session.enqueue_many(first, [{"number": 2}])
        await eventually(lambda: app.counts() == {"done": 4})
        async with async_app.Session() as session:
            assert (await async_app.jobs.get(session, handle)).status == "done"
    assert app.effects() == [1, 2, 11, 12]
    assert loops == [asyncio.get_running_loop()] * 2


def test_row_queue_works_rows_in_place(app):
    @app.emails.handler(max_attempts=2, backoff=0)
    def deliver(ctx: Context, email: Email):
        if email.region == "nowhere":
            raise ValueError("no route")
        email.status = "sent"

    with app.Session.begin() as session:
        session.add(Email())
        session.enqueue(Email())
        session.enqueue(Email(region="nowhere"))
    app.emails.worker(burst=True).run()
    assert app.sql("SELECT status FROM emails ORDER BY id") == ["draft", "sent", "draft"]
    assert app.sql("SELECT queue_status FROM emails ORDER BY id") == [None, "done", "dead"]


def test_worker_without_handlers_is_refused(app):
    with pytest.raises(DefinitionError, match="no handlers"):
        app.jobs.worker()
