"""The application's own sessions, and those of the frameworks that wrap them."""

import asyncio

import pytest
import sqlmodel
from flask import Flask, current_app
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Delete, Update, event, select, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import (
    Mapped,
    Session,
    mapped_column,
    registry,
    scoped_session,
    selectinload,
    sessionmaker,
)

from sqla_queue import (
    AsyncContext,
    Context,
    DefinitionError,
    JobMixin,
    JobQueue,
    QueueMixin,
    QueueSessionMixin,
    RowQueue,
    Worker,
    claim,
    complete,
    enqueue,
)
from tests.support.app import Effect, Email, Job


def test_scoped_sessions_go_through_the_plain_functions(app):
    scoped = scoped_session(sessionmaker(app.engine))
    enqueue(scoped, Email())
    complete(scoped, claim(scoped, Email))
    assert RowQueue(Email, scoped).counts(scoped)["done"] == 1
    scoped.remove()


async def test_async_scoped_sessions_do_too(async_app):
    scoped = async_scoped_session(async_sessionmaker(async_app.engine), asyncio.current_task)
    enqueue(scoped, Email())
    await complete(scoped, await claim(scoped, Email))
    assert (await RowQueue(Email, scoped).counts(scoped))["done"] == 1
    await scoped.remove()


def test_a_session_that_neither_flushes_nor_begins_by_itself(app):
    with Session(app.engine, autoflush=False, autobegin=False) as session, session.begin():
        email = Email()
        enqueue(session, email)
        email.region = "us"
        assert claim(session, Email, where=Email.region == "us") == [email]
        complete(session, email)
    assert app.sql("SELECT queue_status FROM emails") == ["done"]


@pytest.mark.parametrize("is_async", [False, True], ids=["sessionmaker", "async_sessionmaker"])
def test_handlers_get_the_applications_class_options_and_events(app, make_async_engine, is_async):
    class ShopSession(QueueSessionMixin, Session):
        pass

    if is_async:
        maker = async_sessionmaker(
            make_async_engine(), sync_session_class=ShopSession, info={"shop": 10}
        )
    else:
        maker = sessionmaker(app.engine, class_=ShopSession, info={"shop": 10})

    @event.listens_for(ShopSession if is_async else maker, "before_flush")
    def stamp(session, *_):
        for effect in session.new:
            effect.number += session.info["shop"]

    jobs = JobQueue(Job, maker)

    @jobs.task
    def plain(ctx: Context):
        assert isinstance(ctx.session, ShopSession)
        ctx.session.add(Effect(number=1))
        ctx.session.enqueue(awaited)

    @jobs.task
    async def awaited(ctx: AsyncContext):
        assert isinstance(ctx.session.sync_session, ShopSession)
        ctx.session.add(Effect(number=2))

    app.enqueue(plain)
    jobs.worker(burst=True).run()
    assert app.effects() == [11, 12]


async def test_an_async_subclass_takes_the_mixin(async_app):
    class ShopSession(QueueSessionMixin, AsyncSession):
        pass

    async with ShopSession(async_app.engine) as session:
        session.enqueue(Email())
        [email] = await session.claim(Email)
        await session.complete(email)
        assert email.queue_finished_at is not None


def test_a_sessionmaker_may_get_its_engine_later_or_another(app, make_engine):
    maker = sessionmaker()
    jobs = JobQueue(Job, maker)
    key = app.enqueue(jobs.task(name="noop")(lambda: None))
    with pytest.raises(DefinitionError, match="Bind the sessionmaker first"):
        jobs.worker(burst=True)
    maker.configure(bind=make_engine(execution_options={"schema_translate_map": {None: "none"}}))
    jobs.worker(burst=True)
    maker.configure(bind=app.engine)
    jobs.worker(burst=True).run()
    assert app.get(key).status == "done"


def test_a_session_that_reads_from_replicas_claims_on_the_primary(app, make_engine):
    replica = make_engine(execution_options={"postgresql_readonly": True})

    class Routing(QueueSessionMixin, Session):
        def get_bind(self, mapper=None, clause=None):
            return app.engine if self._flushing or isinstance(clause, Update | Delete) else replica

    emails = RowQueue(Email, sessionmaker(class_=Routing))

    @emails.handler
    def deliver(email: Email):
        email.status = "sent"

    with Routing() as session:
        for _ in range(3):
            session.enqueue(Email())
        session.complete(session.claim(Email))
        session.complete(session.claim(Email, options=[selectinload(Email.order)]))
        session.commit()
        assert session.scalar(text("SHOW transaction_read_only")) == "on"
    emails.worker(burst=True).run()
    assert app.sql("SELECT status FROM emails ORDER BY id") == ["draft", "draft", "sent"]


@pytest.fixture
def flask_shop(app):
    db, web = SQLAlchemy(), Flask(__name__)

    class Job(JobMixin, db.Model):
        __tablename__ = "flask_jobs"

    class Letter(QueueMixin, db.Model):
        id: Mapped[int] = mapped_column(primary_key=True)
        sender: Mapped[str | None]

    web.config["SQLALCHEMY_DATABASE_URI"] = app.url
    db.init_app(web)
    with web.app_context():
        db.create_all()
    yield db, web, Job, Letter
    with web.app_context():
        db.engine.dispose()


def test_flask_sqlalchemy(app, flask_shop):
    db, web, Job, Letter = flask_shop
    with web.app_context():
        jobs, letters = JobQueue(Job, db.session), RowQueue(Letter, db.session)
    letters.around(lambda _: web.app_context())

    @jobs.task
    def write(ctx: Context):
        ctx.session.enqueue(Letter())

    @jobs.task
    async def write_async(ctx: AsyncContext):
        ctx.session.enqueue(Letter())

    @letters.handler
    def sign(letter):
        letter.sender = current_app.name

    with web.app_context():
        enqueue(db.session, write)
        enqueue(db.session, write_async)
        enqueue(db.session, Letter())
        complete(db.session, claim(db.session, Letter))
        db.session.commit()
    for queue in (jobs, letters):
        queue.worker(burst=True).run()
    assert app.sql("SELECT sender FROM letter ORDER BY id") == [None, web.name, web.name]


def test_flask_queues_may_be_made_before_the_application(app, flask_shop):
    db, web, Job, _ = flask_shop
    jobs = JobQueue(Job, db.session)

    @jobs.task
    def write(ctx: Context):
        ctx.session.add(Effect(number=1))

    with pytest.raises(DefinitionError, match=r"app\.app_context\(\)"):
        jobs.worker()
    with web.app_context():
        enqueue(db.session, write)
        db.session.commit()
        jobs.worker(burst=True).run()
    assert app.effects() == [1]


def test_sqlmodel(engine):
    class Model(sqlmodel.SQLModel, registry=registry()):
        pass

    class Job(JobMixin, Model, table=True):
        __tablename__ = "jobs"
        tenant: str | None = None

    class Hero(QueueMixin, Model, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        name: str

    Model.metadata.create_all(engine)
    maker = sessionmaker(engine, class_=sqlmodel.Session)
    jobs, heroes = JobQueue(Job, maker), RowQueue(Hero, maker)

    @jobs.task
    def greet(ctx: Context, hero: Hero):
        return ctx.session.exec(sqlmodel.select(Hero.name).where(Hero.id == hero.id)).one()

    @heroes.handler
    def promote(hero: Hero):
        hero.name = hero.name.upper()

    with maker() as session:
        first, second = Hero(name="first"), Hero(name="second")
        enqueue(session, first)
        enqueue(session, second)
        handle = enqueue(session, greet.using(columns={"tenant": "a"}), first)
        session.add(Job(task="greet", payload={"hero": 1}, tenant="b"))
        complete(session, claim(session, Hero)[0])
        assert first.model_dump() == {"id": 1, "name": "first"}
        session.commit()
        Worker(jobs, heroes, burst=True).run()
        assert jobs.get(session, handle).result == "first"
        assert jobs.counts(session)["done"] == 2
        assert session.scalars(select(Hero.name).order_by(Hero.id)).all() == ["first", "SECOND"]
