"""A live job is never run twice, and a lost one is never finished twice."""

import os
import threading
import time

import pytest
from sqlalchemy import create_engine, text

from sqla_queue import AsyncContext, Context, JobQueue
from sqla_queue.jobs.backoff import DEFAULT_BACKOFF, delay_after
from tests.support.app import Effect, Email, Job
from tests.support.waiting import wait_until

LEASE = 0.6
EXPIRE = "UPDATE jobs SET lease_expires_at = now() - interval '1 s'"


def outlive_the_lease(app, table="jobs", started="started_at"):
    age = f"SELECT min(extract(epoch FROM now() - {started})) FROM {table}"
    wait_until(lambda: app.sql(age)[0] > 2 * LEASE)


@pytest.mark.parametrize("writes", [True, False])
def test_run_that_lost_its_claim_cannot_finish_even_if_its_worker_reclaimed_the_job(app, writes):
    entered, leave = [threading.Event(), threading.Event()], [threading.Event(), threading.Event()]

    @app.jobs.task(max_attempts=1)
    def work(ctx: Context):
        run = int(entered[0].is_set())
        if writes:
            ctx.session.add(Effect(number=run))
        entered[run].set()
        leave[run].wait()
        return run

    job = app.enqueue(work)
    with app.jobs.worker(lease=600, grace=0) as worker:
        entered[0].wait()
        app.sql(EXPIRE)
        entered[1].wait()  # the same worker, and the same attempt number
        assert app.get(job).attempts == 1
        leave[0].set()
        wait_until(
            lambda: (
                worker._services.claimer.jobs_ended
                and len(worker._services.claimer.consumers[0].held) == 1
            )
        )
        assert app.get(job).status == "processing"
        leave[1].set()
        wait_until(lambda: app.get(job).status == "done")

    assert app.get(job).result == 1
    assert app.effects() == ([1] if writes else [])


def test_full_pool_does_not_delay_heartbeats(app):
    engine = create_engine(app.url, pool_size=1, max_overflow=0)
    jobs, runs = JobQueue(Job, engine), []

    @jobs.task
    def hog(ctx: Context):
        runs.append(ctx.attempt)
        ctx.session.execute(text("SELECT 1"))
        outlive_the_lease(app)

    app.enqueue(hog)
    jobs.worker(burst=True, lease=LEASE).run()
    engine.dispose()

    assert (runs, app.counts()) == ([1], {"done": 1})


async def test_blocked_event_loop_does_not_delay_heartbeats(app, async_app):
    runs = []

    @async_app.jobs.task
    async def block(ctx: AsyncContext):
        runs.append(ctx.attempt)
        outlive_the_lease(app)

    app.enqueue(block)
    async with async_app.jobs.worker(burst=True, lease=LEASE):
        pass

    assert (runs, app.counts()) == ([1], {"done": 1})


def test_handler_that_locks_its_own_row_keeps_it_and_holds_up_no_other(app):
    runs = []

    @app.emails.handler
    def deliver(ctx: Context, email: Email):
        runs.append(email.region)
        if email.region == "locks":
            email.status = "sent"
            ctx.session.flush()
        outlive_the_lease(app, "emails", "queue_started_at")

    with app.Session.begin() as session:
        for region in ("locks", "reads"):
            session.enqueue(Email(region=region))
    app.emails.worker(burst=True, lease=LEASE).run()

    assert sorted(runs) == ["locks", "reads"]
    assert app.sql("SELECT queue_status FROM emails") == ["done", "done"]


def test_handler_cannot_commit_its_session(app):
    @app.jobs.task(max_attempts=1)
    def hasty(ctx: Context):
        ctx.session.add(Effect(number=1))
        ctx.session.commit()

    job = app.enqueue(hasty)
    app.work()

    assert "A handler cannot commit ctx.session" in app.get(job).last_error
    assert app.effects() == []


def test_writes_after_a_handlers_rollback_still_commit_with_the_job(app):
    @app.jobs.task(backoff=0)
    def second_thoughts(ctx: Context):
        ctx.session.add(Effect(number=0))
        ctx.session.flush()
        ctx.session.rollback()
        ctx.session.add(Effect(number=ctx.attempt))
        ctx.session.flush()
        if ctx.attempt == 1:
            raise RuntimeError

    app.enqueue(second_thoughts)
    app.work()

    assert app.effects() == [2]


def test_task_that_an_old_worker_does_not_know_waits_for_a_new_one(app, tasks, make_queue):
    app.jobs.task(name="old")(lambda: None)
    job = app.enqueue(tasks.write, 1)
    app.work()
    assert (app.get(job).status, app.get(job).attempts) == ("pending", 0)

    make_queue(app.url).worker(burst=True).run()
    assert app.effects() == [1]


def test_attempt_400_of_a_job_with_a_64_bit_id_is_retried(app):
    @app.jobs.task(max_attempts=1000)
    def fail(ctx: Context):
        raise RuntimeError(ctx.job_id)

    app.sql("SELECT setval(pg_get_serial_sequence('jobs', 'id'), :id)", id=2**40)
    job = app.enqueue(fail)
    app.sql("UPDATE jobs SET attempts = 399")
    app.work()

    assert (app.get(job).attempts, app.get(job).last_error) == (400, f"RuntimeError: {2**40 + 1}")
    assert 3500 < app.sql("SELECT extract(epoch FROM run_at - now()) FROM jobs")[0] < 3601
    assert delay_after(DEFAULT_BACKOFF, 10**6, RuntimeError()) < 3601


@pytest.mark.parametrize("skew", [-86_400, 86_400])
def test_workers_wall_clock_plays_no_part(app, monkeypatch, skew):
    true_time, leases = time.time, []
    monkeypatch.setattr(time, "time", lambda: true_time() + skew)

    @app.jobs.task
    def look():
        leases.extend(app.sql("SELECT extract(epoch FROM lease_expires_at - now()) FROM jobs"))

    app.enqueue(look)
    later = app.enqueue(look.using(delay=3600))
    app.work(lease=100)

    assert [40 < left <= 100 for left in leases if left is not None] == [True]
    assert app.get(later).status == "pending"


def test_finish_time_is_not_the_start_of_a_long_transaction(app):
    @app.jobs.task
    def slow(ctx: Context):
        ctx.session.execute(text("SELECT pg_sleep(0.2)"))
        return ctx.session.scalar(text("SELECT extract(epoch FROM now())::float8"))

    job = app.enqueue(slow)
    app.work()

    assert app.get(job).finished_at.timestamp() >= app.get(job).result + 0.2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_process_shares_no_connection_and_no_name(app):
    @app.jobs.task
    def whoami(ctx: Context):
        return ctx.session.scalar(text("SELECT claimed_by FROM jobs"))

    job = app.enqueue(whoami)
    [ours] = app.sql("SELECT pg_backend_pid()")
    worker = app.jobs.worker(burst=True)
    if (child := os.fork()) == 0:
        try:
            app.sql("INSERT INTO effects (number) VALUES (pg_backend_pid())")
            worker.run()
            app.engine.dispose()
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    assert app.sql("SELECT pg_backend_pid()") == [ours]
    assert app.effects() not in ([], [ours])
    assert f":{child}:" in app.get(job).result
