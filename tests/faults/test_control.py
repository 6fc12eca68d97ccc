"""Timeouts, cancelling, pausing, progress, and waiting for a result."""

import asyncio
import threading

import pytest

from sqla_queue import AsyncContext, Context, JobFailed, JobNotFound
from tests.support.app import Effect
from tests.support.waiting import eventually, wait_until


def manage(app, action, *arguments):
    with app.Session.begin() as session:
        return action(session, *arguments)


def reaches(app, job, status):
    wait_until(lambda: app.get(job).status == status)
    return app.get(job)


def test_async_handler_is_interrupted_at_its_timeout(app):
    @app.jobs.task(timeout=0.2, max_attempts=1)
    async def hang(ctx: AsyncContext):
        ctx.session.add(Effect(number=1))
        await ctx.session.flush()
        await asyncio.Event().wait()

    job = app.enqueue(hang)
    app.work()

    assert app.get(job).last_error == "TimeoutError: Timed out after 0.2 seconds"
    assert app.effects() == []


def test_thread_past_its_timeout_keeps_its_slot_and_its_job(app):
    release, runs = threading.Event(), []

    @app.jobs.task(timeout=0.05, max_attempts=1)
    def stubborn(ctx: Context):
        runs.append(ctx.attempt)
        ctx.session.add(Effect(number=1))
        release.wait()

    job, behind = app.enqueue(stubborn), app.enqueue(app.jobs.task(name="next")(lambda: None))
    with app.jobs.worker(concurrency=1, lease=0.6) as worker:
        renewed = "SELECT max(lease_expires_at - started_at) > '1.5 s' FROM jobs"
        wait_until(lambda: app.sql(renewed)[0])
        assert app.get(behind).status == "pending"
        assert "past its timeout" in worker.health().problems[0]
        release.set()
        reaches(app, behind, "done")

    assert app.get(job).last_error.startswith("TimeoutError")
    assert (runs, app.effects()) == ([1], [])


def test_cancelled_waiting_job_never_runs(app, tasks, make_queue):
    due, later = app.enqueue(tasks.write, 1), app.enqueue(tasks.write.using(delay=60), 2)

    assert manage(app, app.jobs.cancel, [due, later]) == 2
    make_queue(app.url).worker(burst=True).run()
    assert (app.counts(), app.effects()) == ({"cancelled": 2}, [])


@pytest.mark.parametrize("is_async", [False, True])
def test_cancelled_running_job_is_told_and_its_writes_are_undone(app, is_async):
    started = threading.Event()

    def sync(ctx: Context):
        ctx.session.add(Effect(number=1))
        started.set()
        wait_until(lambda: ctx.cancelled)

    async def awaited(ctx: AsyncContext):
        ctx.session.add(Effect(number=1))
        await ctx.session.flush()
        started.set()
        await asyncio.Event().wait()

    job = app.enqueue(app.jobs.task(awaited if is_async else sync))
    with app.jobs.worker(lease=600):  # so it isn't a routine heartbeat that brings the news
        started.wait()
        assert manage(app, app.jobs.cancel, job) == 1
        reaches(app, job, "cancelled")

    assert app.effects() == []


def test_cancelled_job_whose_worker_dies_is_not_run_again(app, tasks, make_queue):
    job = app.enqueue(tasks.write, 1)
    with app.Session.begin() as session:
        session.claim(app.jobs.model, limit=1)
    manage(app, app.jobs.cancel, job)
    app.sql("UPDATE jobs SET lease_expires_at = now()")
    make_queue(app.url).worker(burst=True).run()

    assert (app.get(job).status, app.effects()) == ("cancelled", [])


def test_paused_queue_waits_while_others_run(app, tasks, make_queue):
    with make_queue(app.url).worker():
        manage(app, app.jobs.pause, "mail")
        paused = app.enqueue(tasks.write.using(queue="mail", priority=1), 1)
        reaches(app, app.enqueue(tasks.write, 2), "done")
        assert (app.get(paused).status, app.get(paused).attempts) == ("pending", 0)

        manage(app, app.jobs.resume, "mail")
        reaches(app, paused, "done")


def test_progress_shows_while_the_job_runs(app):
    seen = []

    @app.jobs.task
    def export(ctx: Context):
        for done in (1, 2):
            ctx.progress(done, 2, "rows")
            wait_until(lambda done=done: app.sql("SELECT progress['done'] FROM jobs") == [done])
            seen.append(app.get(ctx.job_id).progress)

    app.enqueue(export)
    app.work(lease=600)

    assert seen == [{"done": done, "total": 2, "message": "rows"} for done in (1, 2)]


def test_wait_returns_the_result_or_says_why_there_is_none(app):
    @app.jobs.task(max_attempts=1)
    def invert(number: int):
        return 1 / number

    good, bad = app.enqueue(invert, 4), app.enqueue(invert, 0)
    with app.Session() as session:
        with pytest.raises(TimeoutError, match="still pending"):
            app.jobs.wait(session, good, timeout=0.01)
        with pytest.raises(JobNotFound):
            app.jobs.wait(session, bad + 1)
        with app.jobs.worker():
            assert app.jobs.wait(session, good) == 0.25
            with pytest.raises(JobFailed, match="ZeroDivisionError"):
                app.jobs.wait(session, bad)


async def test_async_wait_leaves_the_event_loop_to_the_handler(app, async_app):
    may_answer = asyncio.Event()

    @async_app.jobs.task
    async def answer():
        await may_answer.wait()
        return 42

    job = app.enqueue(answer)
    async with async_app.jobs.worker(), async_app.Session() as session:
        waiting = asyncio.ensure_future(async_app.jobs.wait(session, job))
        await eventually(lambda: app.get(job).status == "processing")
        assert not waiting.done()
        may_answer.set()

        assert await waiting == 42
