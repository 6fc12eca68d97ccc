"""`ctx.stopping`, `ctx.enqueued_at` and `ctx.columns`."""

import enum
import threading

import pytest
from sqlalchemy import Enum
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import AsyncContext, Context, JobMixin, JobQueue, Retry
from sqla_queue.handling import own_columns
from sqla_queue.testing import drain
from tests.support.app import Effect, Email
from tests.support.waiting import PATIENCE, wait_until


def test_a_handler_can_finish_early_when_its_worker_stops(app):
    began = threading.Event()

    @app.jobs.task
    def long(ctx: Context):
        assert not ctx.stopping
        began.set()
        wait_until(lambda: ctx.stopping)
        ctx.session.add(Effect(number=1))

    app.enqueue(long)
    with app.jobs.worker():
        assert began.wait(PATIENCE)
    assert (app.effects(), app.counts()) == ([1], {"done": 1})


@pytest.mark.parametrize("way", ["worker", "drain"])
async def test_every_attempt_has_the_first_enqueue_and_the_columns(app, async_app, way):
    jobs, seen = async_app.jobs, set()

    def note(ctx):
        seen.add((ctx.job_id, ctx.attempt, ctx.enqueued_at, *ctx.columns.items()))
        if ctx.attempt == 1:
            raise Retry(0)

    @jobs.task
    async def awaited(ctx: AsyncContext):
        note(ctx)

    tasks = [jobs.task(note), awaited] * 3
    ids = [app.enqueue(task.using(columns={"tenant_id": n})) for n, task in enumerate(tasks)]
    if way == "worker":
        async with jobs.worker(burst=True):
            pass
    else:
        async with async_app.Session.begin() as session:
            await drain(session, jobs, raise_errors=False)
    assert seen == {
        (job, attempt, app.get(job).enqueued_at, ("tenant_id", n))
        for n, job in enumerate(ids)
        for attempt in (1, 2)
    }


def test_only_jobs_that_ask_are_read_and_only_the_first_holds_up_the_loop(app, monkeypatch):
    asked, ask = [], own_columns._ask

    def noting(transaction, *, is_async):
        asked.append((transaction.jobs[0].task, is_async))
        return ask(transaction, is_async=is_async)

    monkeypatch.setattr(own_columns, "_ask", noting)

    @app.jobs.task
    async def asks(ctx: AsyncContext):
        assert ctx.enqueued_at
        assert ctx.columns

    @app.jobs.task
    async def does_not(ctx: AsyncContext): ...

    for task in (asks, does_not, asks, does_not):
        app.enqueue(task)
    app.work(concurrency=1)
    assert (asked, app.counts()) == ([("asks", False), ("asks", True)], {"done": 4})


def test_a_hook_may_ask_after_the_commit_and_for_a_row(app):
    seen = []

    @app.jobs.around
    @app.emails.around
    def afterwards(ctx):
        yield
        seen.append(dict(ctx.columns))

    app.emails.handler(lambda email: None)
    write = app.jobs.task(name="write")(lambda ctx: ctx.session.add(Effect(number=1)))
    app.enqueue(write.using(columns={"tenant_id": 7}))
    with app.Session.begin() as session:
        session.enqueue(Email(region="us"))
    app.work()
    app.emails.worker(burst=True).run()
    assert seen == [
        {"tenant_id": 7},
        {"id": 1, "region": "us", "status": "draft", "order_id": None},
    ]


class Plan(enum.Enum):
    FREE = 1


def test_values_have_their_types_and_a_bad_one_fails_only_its_job(app):
    class Base(DeclarativeBase):
        pass

    class Job(JobMixin, Base):
        __tablename__ = "typed_jobs"
        plan: Mapped[Plan] = mapped_column("plan_name", Enum(Plan, native_enum=False))

    Base.metadata.create_all(app.engine)
    jobs = JobQueue(Job, app.engine)
    jobs.task(name="t", max_attempts=1)(lambda ctx: ctx.columns["plan"].value)
    app.sql("INSERT INTO typed_jobs (task, plan_name) VALUES ('t', 'GOLD'), ('t', 'FREE')")
    jobs.worker(burst=True).run()
    assert app.sql("SELECT result FROM typed_jobs_history") == [1]
    assert "'GOLD' is not among" in app.sql("SELECT last_error FROM typed_jobs")[0]
