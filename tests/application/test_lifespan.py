"""`@jobs.lifespan` and `ctx.state`, in this process and in `drain()`."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar

import pytest

from sqla_queue import AsyncContext, Context, DefinitionError, Worker
from sqla_queue.testing import drain
from tests.support.app import Email
from tests.support.waiting import PATIENCE, wait_until

private = ContextVar("private", default=None)


def declare(jobs, kind):
    """Declare a lifespan and a task of each kind, which note what they see."""
    seen = []

    def plain():
        seen.append("set-up")
        private.set("the lifespan's")
        yield "state"
        seen.append("clean-up")

    async def awaited():
        seen.append("set-up")
        private.set("the lifespan's")
        async with asyncio.TaskGroup():  # which has to be left by the task that entered it
            yield asyncio.get_running_loop()
        seen.append("clean-up")

    jobs.lifespan(
        {
            "generator": plain,
            "manager": contextmanager(plain),
            "async generator": awaited,
            "async manager": lambda: asynccontextmanager(awaited)(),
        }[kind]
    )

    @jobs.task
    def first(ctx: Context[object]):
        seen.append(bool(ctx.state) and private.get() is None)

    @jobs.task
    async def second(ctx: "AsyncContext[object]"):
        seen.append(ctx.state in ("state", asyncio.get_running_loop()) and private.get() is None)

    return seen, [first, second, second]


EXPECTED = ["set-up", True, True, True, "clean-up"]


@pytest.mark.parametrize("kind", ["generator", "manager", "async generator", "async manager"])
def test_it_encloses_the_jobs_of_a_worker_and_of_a_drain(app, kind):
    seen, tasks = declare(app.jobs, kind)
    with app.Session() as session:
        for run in (app.work, lambda: drain(session, app.jobs)):
            for task in tasks:
                app.enqueue(task)
            run()
    assert seen == EXPECTED * 2


@pytest.mark.parametrize("kind", ["generator", "async generator"])
async def test_on_the_callers_loop(app, async_app, kind):
    seen, tasks = declare(async_app.jobs, kind)
    async with async_app.Session() as session:
        for task in tasks:
            session.enqueue(task)
        await drain(session, async_app.jobs)
        await session.rollback()
    for task in tasks:
        app.enqueue(task)
    async with async_app.jobs.worker(burst=True):
        pass
    assert seen == EXPECTED * 2


def test_queues_share_one_lifespan(app):
    states = []

    @app.jobs.lifespan
    @app.emails.lifespan
    def clients():
        states.append(users := set())
        yield users

    app.emails.handler(lambda ctx, email: ctx.state.add("row"))
    app.enqueue(app.jobs.task(name="job")(lambda ctx: ctx.state.add("job")))
    with app.Session.begin() as session:
        session.enqueue(Email())
    Worker(app.jobs, app.emails, burst=True).run()
    assert states == [{"row", "job"}]


def test_a_failed_set_up_claims_nothing_and_undoes_the_others(app, caplog):
    left = []

    @app.emails.lifespan
    def fine():
        yield
        left.append(True)

    @app.jobs.lifespan
    async def broken():
        raise LookupError("no key")
        yield

    app.emails.handler(lambda email: None)
    job = app.enqueue(app.jobs.task(name="job")(lambda: None))
    worker = Worker(app.emails, app.jobs)
    with pytest.raises(LookupError, match="no key"), worker:
        pytest.fail("The worker has started")
    with pytest.raises(LookupError, match="no key"), app.Session() as session:
        drain(session, app.emails, app.jobs)
    assert (left, app.get(job).attempts) == ([True, True], 0)
    assert "no key" in worker.health().problems[0]
    assert "The lifespan's set-up has failed" in caplog.text


def test_a_background_task_that_fails_stops_the_worker(app):
    async def refresh_tokens():
        raise OSError("no tokens")

    @app.jobs.lifespan
    async def refreshing():
        async with asyncio.TaskGroup() as group:
            group.create_task(refresh_tokens())
            yield

    app.jobs.task(name="job")(lambda: None)
    with pytest.raises(ExceptionGroup) as raised:
        app.jobs.worker().run()
    assert raised.group_contains(OSError, match="no tokens")


async def test_a_set_up_that_hangs_does_not_keep_a_worker_from_stopping(app):
    began, ended = asyncio.Event(), asyncio.Event()

    @app.jobs.lifespan
    async def hanging():
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            ended.set()
        yield

    app.jobs.task(name="job")(lambda: None)
    worker = app.jobs.worker()
    starting = asyncio.create_task(worker.__aenter__())
    await began.wait()
    worker.stop(now=True)
    await asyncio.wait_for(asyncio.gather(starting, ended.wait()), PATIENCE)
    assert app.sql("SELECT count(*) FROM jobs_registry") == [0]


def test_it_outlasts_a_handler_whose_job_is_handed_back(app, monkeypatch):
    monkeypatch.setattr("sqla_queue.worker.worker._TIME_TO_RETURN", PATIENCE)
    seen, has_left = [], threading.Event()

    @app.jobs.lifespan
    def client():
        yield
        has_left.set()

    @app.jobs.task
    def long(ctx: Context):
        seen.append("began")
        wait_until(lambda: ctx.cancelled)
        seen.append(has_left.wait(0.5))

    app.enqueue(long)
    with app.jobs.worker(grace=0):
        wait_until(lambda: seen)
    assert (seen, has_left.is_set()) == (["began", False], True)


def test_mistakes_are_refused_with_the_fix(app):
    async def never_yields(): ...

    def takes_app(app):
        yield

    for wrong, words in [
        (never_yields, "never yields"),
        (contextmanager(takes_app), "must take no arguments"),
        (nullcontext(), "takes a function, not nullcontext"),
    ]:
        with pytest.raises(DefinitionError, match=f"{words}.*with a `yield`"):
            app.jobs.lifespan(wrong)

    job = app.enqueue(app.jobs.task(name="job", max_attempts=1)(lambda ctx: ctx.state))
    app.work()
    assert "Declare one with @jobs.lifespan" in app.get(job).last_error

    for number in range(2):  # as a factory does when it is called again
        app.jobs.lifespan(lambda number=number: number)
    with pytest.raises(DefinitionError, match="has a lifespan already"):
        app.jobs.lifespan(nullcontext)
    with pytest.raises(DefinitionError, match="returned int, which is no context manager"):
        app.work()
