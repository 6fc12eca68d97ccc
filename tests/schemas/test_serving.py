"""One worker on many schemas: each job runs in its own, and nothing passes from one to another."""

import threading

import pytest
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from sqla_queue import (
    ArgumentError,
    AsyncContext,
    Context,
    DefinitionError,
    JobQueue,
    Limit,
    Locked,
    QueueSession,
    enqueue,
)
from sqla_queue.db import precompiled
from sqla_queue.testing import drain
from sqla_queue.worker.tenants import scout
from tests.support.app import ASYNC_DRIVER, Effect, Email, Job, Order
from tests.support.waiting import PATIENCE, eventually, wait_until

ODD = ['A "b"; --', "50% :x $1 $name$ \\", "cancel", "Ünï in x"]


@pytest.fixture
def no_polling(monkeypatch):
    """After its first polls, a worker learns of jobs only from wake-ups that name a schema."""
    monkeypatch.setattr(scout, "_POLL_EVERY", 3600)
    monkeypatch.setattr(scout.Scout, "ask", lambda _: None)


def refunding(jobs, ran):
    @jobs.task
    def follow(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))
        ctx.session.flush()

    @jobs.task
    def refund(ctx: Context, order: Order, number: int):
        ran.append((ctx.schema, order.email))
        order.receipts += number
        ctx.session.enqueue(follow, number)

    return refund


def test_rows_jobs_and_commits_stay_in_their_schema(tenants, monkeypatch):
    monkeypatch.setattr(precompiled, "MOST_FOR_TENANTS", 3)
    for name in ODD:
        tenants.add(name)
    refund = refunding(tenants.jobs, ran := [])
    for number, name in enumerate(tenants.names, 1):
        with tenants.session(name) as session, session.begin():
            session.add(order := Order(id=1, email=name))
            for _ in range(5):
                session.enqueue(refund, order, number)
    tenants.work()
    assert set(ran) == {(name, name) for name in tenants.names}
    for number, name in enumerate(tenants.names, 1):
        assert tenants.call(name, Session.get, Order, 1).receipts == 5 * number
        assert tenants.effects(name) == [number] * 5
        assert tenants.counts(name) == {"done": 10}


def test_a_wake_up_and_a_cancellation_name_their_schema(tenants, no_polling):
    for name in ODD:
        tenants.add(name)
    started = []

    @tenants.jobs.task
    def spin(ctx: Context):
        started.append(ctx.schema)
        wait_until(lambda: ctx.cancelled)

    with tenants.jobs.worker(lease=3600):
        wait_until(lambda: tenants.sql("SELECT 1 FROM pg_stat_activity WHERE query = 'SELECT 1'"))
        jobs = {name: tenants.enqueue(name, spin) for name in ODD}
        wait_until(lambda: sorted(started) == sorted(ODD))
        for name, job in jobs.items():
            tenants.call(name, tenants.jobs.cancel, job)
            wait_until(lambda name=name: tenants.counts(name) == {"cancelled": 1})


async def test_async_sessions_and_handlers_with_a_function_that_queries(tenants):
    engine = create_async_engine(tenants.url.set(drivername=f"postgresql+{ASYNC_DRIVER}"))
    tenants.sql("CREATE TABLE tenants AS SELECT unnest(ARRAY['acme', 'bolt']) AS name")

    def listed(session):
        return session.connection().exec_driver_sql("SELECT name FROM tenants").scalars()

    jobs = JobQueue(Job, engine, schemas=listed)

    @jobs.task
    async def note(ctx: AsyncContext, number: int):
        ctx.session.add(Effect(number=number))
        return ctx.schema, len((await ctx.session.scalars(select(Effect))).all())

    @jobs.task
    def note_in_thread(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    async with jobs.worker():
        for number, name in enumerate(tenants.names):
            async with AsyncSession(engine) as session:
                await session.connection(execution_options={"schema_translate_map": {None: name}})
                job = enqueue(session, note, number)
                await session.commit()
                await session.connection(execution_options={"schema_translate_map": {None: name}})
                assert await jobs.wait(session, job) == [name, 1]
                assert await jobs.schemas(session) == ["acme", "bolt"]
                enqueue(session, note_in_thread, number)
                await session.commit()
            await eventually(lambda n=number, name=name: tenants.effects(name) == [n, n])
    await engine.dispose()


def test_a_session_class_that_chooses_its_engine_is_translated_too(tenants):
    class Routing(QueueSession):
        def get_bind(self, *_, **__):
            return tenants.engine_of("acme")

    jobs = JobQueue(Job, sessionmaker(class_=Routing), schemas=["acme", "bolt"])

    @jobs.task
    def note(ctx: Context):
        ctx.session.add(Effect(number=1))

    tenants.enqueue("bolt", note)
    jobs.worker(burst=True).run()
    assert (tenants.effects("acme"), tenants.effects("bolt")) == ([], [1])


def test_a_queue_of_rows(tenants):
    @tenants.emails.handler
    def send(ctx: Context, email: Email):
        email.status = f"sent by {ctx.schema}"

    for name in tenants.names:
        with tenants.session(name) as session, session.begin():
            session.add(email := Email(id=1))
            session.enqueue(email)
    tenants.emails.worker(burst=True).run()
    for name in tenants.names:
        assert tenants.call(name, Session.get, Email, 1).status == f"sent by {name}"


def test_tenants_take_turns(tenants):
    order = []
    note = tenants.jobs.task(name="note")(lambda: None)
    tenants.jobs.around(lambda ctx: order.append(ctx.schema) or threading.Lock())
    tenants.enqueue_many("acme", note, [{}] * 100)
    tenants.enqueue_many("bolt", note, [{}] * 5)
    tenants.work(concurrency=1)
    assert len(order) == 105
    assert order[:12].count("bolt") == 5


def test_limits_locks_keys_and_pauses_are_each_tenants_own(tenants):
    tenants.add("paused")
    both = threading.Barrier(2, timeout=PATIENCE)

    @tenants.jobs.task(limit=Limit(running=1, rate=1, per=3600), unique=True, max_attempts=1)
    def meet(order: Locked[Order]):
        both.wait()

    tenants.call("paused", tenants.jobs.pause)
    for name in tenants.names:
        with tenants.session(name) as session, session.begin():
            session.add(order := Order(id=1))
            session.enqueue(meet.using(serial="one"), order)
    tenants.work()
    assert [tenants.counts(name) for name in tenants.names] == [{"done": 1}] * 2 + [{"pending": 1}]


def test_a_worker_can_be_kept_to_some_schemas(tenants, app):
    note = tenants.jobs.task(name="note")(lambda: None)
    for name in tenants.names:
        tenants.enqueue(name, note)
    tenants.work(schemas="bolt")
    assert [tenants.counts(name) for name in tenants.names] == [{"pending": 1}, {"done": 1}]
    app.jobs.task(name="note")(lambda: None)
    with pytest.raises(ArgumentError, match="has schemas="):
        app.jobs.worker(schemas="bolt")


def test_drain_runs_the_sessions_schema_or_else_all(tenants):
    refund = refunding(tenants.jobs, ran := [])
    tenants.add("cove")
    for name in tenants.names:
        with tenants.session(name) as session, session.begin():
            session.add(order := Order(id=1, email=name))
            session.enqueue(refund.using(delay=60), order, 7)
    assert len(tenants.call("bolt", drain, tenants.jobs, advance=60)) == 2
    assert ran == [("bolt", "bolt")]
    with QueueSession(tenants.engine) as session, session.begin():
        assert drain(session, tenants.jobs, advance=40) == []
        assert len(drain(session, tenants.jobs, advance=20)) == 4
        assert "schema_translate_map" not in session.connection().get_execution_options()
    assert ran[1:] == [("acme", "acme"), ("cove", "cove")]
    assert [tenants.effects(name) for name in tenants.names] == [[7]] * 3


async def listed_later():
    return []


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (7, ArgumentError, "names of schemas"),
        ([("acme",)], ArgumentError, "printable text"),
        ([""], ArgumentError, "printable text"),
        (["é" * 32], ArgumentError, "at most 63 bytes"),
        (listed_later, DefinitionError, "plain `def`"),
        (lambda one, two: [], DefinitionError, "no arguments"),
    ],
)
def test_bad_schemas_are_refused(given, error, message):
    with pytest.raises(error, match=message):
        JobQueue(Job, schemas=given)


def test_steps_messages_and_children_stay_in_their_schema(tenants):
    @tenants.jobs.task
    def child(ctx: Context) -> str:
        return ctx.schema

    @tenants.jobs.task
    def flow(ctx: Context):
        first = ctx.step("first", lambda: ctx.schema)
        ctx.sleep("nap", 0.05)
        return [first, ctx.run("child", child), ctx.wait_for("word", str, timeout=PATIENCE)]

    jobs = {name: tenants.enqueue(name, flow) for name in tenants.names}
    with tenants.jobs.worker():
        for name, job in jobs.items():
            assert tenants.call(name, tenants.jobs.send, "word", name, to=job) == 1
        for name, job in jobs.items():
            assert tenants.call(name, tenants.jobs.wait, job) == [name] * 3


@pytest.mark.skipif(not hasattr(Session(), "execution_options"), reason="needs SQLAlchemy 2.1")
def test_a_sessions_own_translation_is_followed_and_replaced(tenants):
    def to(schema):
        return {"execution_options": {"schema_translate_map": {None: schema}}}

    maker = sessionmaker(tenants.engine, class_=QueueSession, **to("acme"))
    jobs = JobQueue(Job, maker, schemas=tenants.names)

    @jobs.task
    def note(ctx: Context):
        ctx.session.add(Effect(number=len(ctx.session.scalars(select(Order)).all())))

    tenants.call("acme", Session.add, Order())
    with jobs.worker(), maker(**to("bolt")) as session:
        job = session.enqueue(note)
        session.commit()
        jobs.wait(session, job)
    assert (tenants.effects("acme"), tenants.effects("bolt")) == ([], [0])
