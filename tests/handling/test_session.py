"""What a handler may do with `ctx.session`, and what it is stopped from doing."""

import asyncio
from contextlib import suppress

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import event, select, text
from sqlalchemy.ext.asyncio import async_scoped_session, create_async_engine
from sqlalchemy.orm import Mapped, mapped_column, scoped_session

from sqla_queue import (
    ArgumentError,
    AsyncContext,
    DefinitionError,
    JobMixin,
    JobQueue,
    RowQueue,
    TransactionError,
    enqueue,
)
from sqla_queue.testing import drain
from tests.support.app import Effect, Email, Job, Order
from tests.support.waiting import wait_until


def begin_again(session):
    session.rollback()
    with session.begin():
        session.add(Effect(number=2))


def wrap_the_error(session):
    try:
        session.commit()
    except Exception as error:
        session.rollback()
        raise RuntimeError("Could not save") from error


WAYS_TO_COMMIT = {
    "session": lambda session: session.commit(),
    "transaction": lambda session: session.get_transaction().commit(),
    "begin": begin_again,
    "wrapped": wrap_the_error,
    "connection": lambda session: session.connection().commit(),
    "connection's transaction": lambda session: session.connection().get_transaction().commit(),
    "text": lambda session: session.execute(text("/* now */ commit")),
    "script": lambda session: session.connection().exec_driver_sql("SELECT 1; END"),
    "dbapi": lambda session: session.connection().connection.commit(),
    "cursor": lambda session: session.connection().connection.cursor().execute("COMMIT"),
}


def test_closing_the_session_leaves_the_work_to_commit(shop):
    @shop.task
    def write(ctx, number: int):
        with ctx.session as session:
            session.add(Effect(number=number))
            if number == 1:
                enqueue(session, write, 2)
            else:
                session.flush()
        ctx.session.close()

    shop.enqueue(write, 1)
    shop.work()
    assert (shop.effects(), shop.counts()) == ([1, 2], {"done": 2})


def test_async_with_does_too(app):
    @app.jobs.task
    async def write(ctx: AsyncContext):
        async with ctx.session as session:
            session.add(Effect(number=1))

    app.enqueue(write)
    app.work()
    assert app.effects() == [1]


def test_a_commit_by_any_route_commits_nothing_and_is_fatal(shop):
    runs = []

    @shop.task(backoff=0)
    def hasty(ctx, way: str):
        runs.append(way)
        ctx.session.add(Effect(number=1))
        ctx.session.flush()
        WAYS_TO_COMMIT[way](ctx.session)

    jobs = shop.enqueue_many(hasty, [{"way": way} for way in WAYS_TO_COMMIT])
    shop.work(concurrency=2)
    assert (shop.effects(), sorted(runs)) == ([], sorted(WAYS_TO_COMMIT))
    for status, attempts, error in map(shop.outcome, jobs):
        assert (status, attempts) == ("dead", 1)
        assert error.startswith("TransactionError: A handler cannot commit")
        assert "commits=True" in error


def test_a_refused_commit_that_is_caught_does_no_harm(shop):
    @shop.task(max_attempts=1)
    def careful(ctx, way: str):
        ctx.session.add(Effect(number=1))
        ctx.session.flush()
        with pytest.raises(TransactionError):
            WAYS_TO_COMMIT[way](ctx.session)
        ctx.session.execute(text("SELECT CASE WHEN true THEN '; commit' END"))

    shop.enqueue_many(
        careful, [{"way": w} for w in ("session", "transaction", "connection", "text")]
    )
    shop.work()
    assert (shop.effects(), shop.counts()) == ([1] * 4, {"done": 4})


def test_the_drivers_own_cursor_still_writes_with_the_job(shop):
    @shop.task(max_attempts=1)
    def write(ctx, swallows: bool):
        raw = ctx.session.connection().connection
        raw.cursor().execute(f"INSERT INTO effects (number) VALUES ({int(swallows)})")
        if swallows:  # the failed COMMIT has undone the write, so the job must not be done
            with suppress(Exception):
                raw.commit()

    shop.enqueue_many(write, [{"swallows": False}, {"swallows": True}])
    shop.work()
    assert (shop.effects(), shop.counts()) == ([0], {"done": 1, "dead": 1})


def test_drain_refuses_commits_and_undoes_settings_too(app):
    @app.jobs.task
    def hasty(ctx, way: str):
        ctx.session.add(Effect(number=1))
        ctx.session.flush()
        WAYS_TO_COMMIT[way](ctx.session)

    @app.jobs.task(commits=True)
    def sets(ctx):
        ctx.session.add(Effect(number=2))
        ctx.session.commit()
        ctx.session.execute(text("SET LOCAL search_path = nowhere"))

    with app.Session() as session:
        for way in ("session", "connection", "text"):
            session.enqueue(hasty, way)
        session.enqueue(sets)
        ran = drain(session, app.jobs, raise_errors=False)
        assert [job.status for job in ran] == ["dead", "dead", "dead", "done"]
        assert session.scalars(select(Effect.number)).all() == [2]
    assert (app.effects(), app.counts()) == ([], {})


def test_the_session_refuses_all_use_once_the_job_has_ended(shop):
    kept = []

    @shop.task
    def keep(ctx, writes: bool):
        kept.append(ctx.session)
        if writes:
            ctx.session.add(Effect(number=1))

    shop.enqueue_many(keep, [{"writes": False}, {"writes": True}])
    shop.work()
    uses = [
        lambda session: session.add(Effect(number=2)),
        lambda session: session.execute(select(1)),
        lambda session: session.get(Order, 1),
        lambda session: enqueue(session, keep, False),
        lambda session: session.commit(),
    ]
    for session, use in [(session, use) for session in kept for use in uses]:
        with pytest.raises(TransactionError, match="The job has ended"):
            use(session)
    assert len(kept) == 2


def test_a_task_that_commits_keeps_what_it_committed(shop):
    held = []

    @shop.task(commits=True, backoff=0)
    def deliver(ctx, order: Order):
        order.receipts += 1
        ctx.session.commit()
        held.append(ctx.session.get_bind().pool.checkedout())
        with ctx.session.begin():
            ctx.session.add(Effect(number=ctx.attempt))
        order.receipts += 10
        ctx.session.flush()
        assert ctx.attempt == 2

    shop.enqueue(deliver, shop.orders()[0])
    shop.work()
    assert (shop.receipts(), shop.effects(), held) == ([12], [1, 2], [0, 0])


def test_increments_before_a_commit_add_up(shop):
    @shop.task(commits=True, max_attempts=1)
    def refund(ctx, order: Order):
        order.receipts += 1
        ctx.session.commit()

    shop.enqueue_many(refund, [{"order": shop.orders()[0]}] * 40)
    shop.work()
    assert (shop.receipts(), shop.counts()) == ([40], {"done": 40})


def test_a_commit_needs_the_claim(shop):
    @shop.task(commits=True)
    def deliver(ctx):
        ctx.session.add(Effect(number=1))
        shop.sql("UPDATE jobs SET claim_token = NULL, status = 'dead'")
        ctx.session.commit()

    shop.enqueue(deliver)
    shop.work()
    assert shop.effects() == []


def test_a_whole_queue_may_commit_unless_a_task_says_otherwise(app):
    jobs, emails = (
        JobQueue(Job, app.engine, commits=True),
        RowQueue(Email, app.engine, commits=True),
    )

    def write(ctx):
        ctx.session.add(Effect(number=1))
        ctx.session.commit()

    @emails.handler
    def deliver(ctx, email: Email):
        ctx.session.delete(email)
        write(ctx)
        ctx.session.add(Effect(number=2))

    app.enqueue(jobs.task(write))
    app.enqueue(jobs.task(name="strict", commits=False)(write))
    with app.Session.begin() as session:
        session.enqueue(Email())
    jobs.worker(burst=True).run()
    emails.worker(burst=True).run()
    assert (app.effects(), app.counts()) == ([1, 1, 2], {"done": 1, "dead": 1})
    with pytest.raises(ArgumentError, match="commits must be True or False"):
        jobs.task(name="typo", commits="no")(write)


def test_a_scoped_session_joins_the_job_and_only_the_job(app):
    scoped = scoped_session(app.Session)
    jobs = JobQueue(Job, scoped, scoped=True)

    @jobs.task(max_attempts=1)
    def write(number: int):
        scoped.add(Effect(number=number))
        scoped.flush()
        scoped.remove()
        assert number % 2

    outside = scoped()
    app.enqueue_many(write, [{"number": number} for number in range(20)])
    jobs.worker(burst=True).run()
    assert (app.effects(), scoped()) == (list(range(1, 20, 2)), outside)
    with pytest.raises(DefinitionError, match="needs the application's scoped session"):
        JobQueue(Job, app.engine, scoped=True)


async def test_an_async_scoped_session_does_too(app, async_app):
    scoped = async_scoped_session(async_app.Session, asyncio.current_task)
    jobs = JobQueue(Job, scoped, scoped=True)

    @jobs.task
    async def write(ctx: AsyncContext):
        assert scoped() is ctx.session
        scoped.add(Effect(number=1))

    app.enqueue(write)
    async with jobs.worker(burst=True):
        pass
    assert app.effects() == [1]


def test_flasks_queries_and_services_join_the_job(app):
    web, db = Flask(__name__), SQLAlchemy()
    web.config["SQLALCHEMY_DATABASE_URI"] = app.url
    db.init_app(web)

    class WebJob(JobMixin, db.Model):
        __tablename__ = "web_jobs"

    class User(db.Model):
        id: Mapped[int] = mapped_column(primary_key=True)
        visits: Mapped[int] = mapped_column(default=0)

    with web.app_context():
        db.create_all()
        jobs = JobQueue(WebJob, db.session, scoped=True)
    jobs.around(lambda _: web.app_context())

    @jobs.task(max_attempts=1)
    def visit(user: User):
        assert User.query.one() is user
        user.visits += 1

    with web.app_context():
        db.session.add(user := User())
        for _ in range(20):
            enqueue(db.session, visit, user)
        db.session.commit()
        jobs.worker(burst=True).run()
        assert user.visits == 20
        db.session.remove()
        db.engine.dispose()


@pytest.mark.parametrize("in_handler", [False, True])
def test_listeners_see_what_they_would_without_a_queue(app, in_handler):
    jobs, seen = JobQueue(Job, app.Session), []
    quick = jobs.task(name="quick")(lambda: None)

    @jobs.task
    def work(ctx):
        change(ctx.session)

    def change(session):
        session.enqueue(quick)
        seen.append([*session, *session.dirty])
        session.add(Effect(number=1))

    if in_handler:
        app.enqueue(work)
    event.listen(app.Session, "before_commit", lambda s: seen.append([type(o) for o in s.new]))
    if in_handler:
        jobs.worker(burst=True).run()
    else:
        with app.Session.begin() as session:
            change(session)
    assert (seen, app.effects()) == ([[], [Effect]], [1])


@pytest.mark.parametrize("vetoes", [False, True])
def test_a_listener_that_flushes_does_not_commit_the_job(app, vetoes):
    jobs = JobQueue(Job, app.Session)
    app.enqueue(
        jobs.task(name="add", max_attempts=1)(lambda ctx: ctx.session.add(Effect(number=1)))
    )

    @event.listens_for(app.Session, "before_commit")
    def audit(session):
        session.flush()
        assert not vetoes
        session.add(Effect(number=2))

    jobs.worker(burst=True).run()
    assert app.effects() == ([] if vetoes else [1, 2])


def test_a_job_is_not_lost_when_a_listener_leaves_nothing_to_flush(app):
    quick = app.jobs.task(name="quick")(lambda: None)
    with app.Session.begin() as session:
        event.listen(session, "before_commit", lambda _: session.expunge_all())
        event.listen(session, "before_commit", lambda _: session.enqueue(quick))
        session.add(Effect(number=1))
        session.enqueue(quick)
    assert app.counts() == {"pending": 2}


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("misuse", ["gather", "gather when connected", "left running"])
def test_sharing_the_session_among_tasks_fails_only_that_job(app, driver, misuse):
    url = app.url.set(drivername=f"postgresql+{driver}")
    jobs, branches = JobQueue(Job, create_async_engine(url, pool_size=2, max_overflow=0)), []

    async def query(session):
        await session.execute(text("SELECT pg_sleep(0.02)"))
        session.add(Effect(number=0))
        await session.flush()

    async def fail():
        raise ValueError

    @jobs.task(max_attempts=1)
    async def careless(ctx: AsyncContext):
        if misuse == "gather":
            await asyncio.gather(query(ctx.session), query(ctx.session))
        await ctx.session.execute(select(1))
        if misuse == "gather when connected":
            await asyncio.gather(query(ctx.session), fail())
        branches.append(asyncio.create_task(query(ctx.session)))
        await asyncio.sleep(0)

    @jobs.task
    async def good(ctx: AsyncContext):
        ctx.session.add(Effect(number=await ctx.session.scalar(select(1))))
        return ctx.session.get_bind().pool.checkedout()

    app.enqueue_many(careless, [{}] * 20)
    with jobs.worker():
        wait_until(lambda: app.counts() == {"dead": 20})
        job = app.enqueue(good)
        wait_until(lambda: app.get(job).status == "done")
    assert (app.effects(), app.get(job).result) == ([1], 1)


@pytest.mark.parametrize("name", ["before_flush", "after_flush", "before_commit", "after_commit"])
def test_listener_that_a_handler_adds_to_its_session_is_called(shop, name):
    heard = []

    @shop.task
    def write(ctx, number: int):
        event.listen(ctx.session, name, lambda *_: heard.append(number))
        ctx.session.add(Effect(number=number))

    for number in range(5):
        shop.enqueue(write, number)
    shop.work()
    assert sorted(heard) == list(range(5))
