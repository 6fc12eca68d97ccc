"""A session that nobody has translated to a tenant, where the default schema has the tables too."""

import pytest
from sqlalchemy import create_engine, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import ArgumentError, JobMixin, JobQueue, QueueMixin, QueueSession, RowQueue
from tests.support.app import SYNC_DRIVER


class Shop:
    """It has models of its own, because a queue without `schemas=` would serve theirs."""

    def __init__(self, engine):
        class Base(DeclarativeBase):
            pass

        class Job(JobMixin, Base):
            __tablename__ = "jobs"

        class Email(QueueMixin, Base):
            __tablename__ = "emails"
            id: Mapped[int] = mapped_column(primary_key=True)

        class Tenant(Base):
            __tablename__ = "tenants"
            schema: Mapped[str] = mapped_column(primary_key=True)

        def listed(session):
            return session.scalars(select(Tenant.schema))

        Base.metadata.create_all(engine)
        self.engine, self.Job, self.Email, self.Tenant = engine, Job, Email, Tenant
        self.jobs = JobQueue(Job, engine, schemas=listed)
        self.emails = RowQueue(Email, engine, schemas=listed)
        self.task = self.jobs.task(name="noop")(lambda: None)
        self.topic = self.jobs.topic("paid", int)
        self.topic.subscriber(group="mail")(lambda event: None)


@pytest.fixture
def shop(url):
    engine = create_engine(url.set(drivername=f"postgresql+{SYNC_DRIVER}"))
    yield Shop(engine)
    engine.dispose()


def test_its_jobs_are_refused_until_the_default_schema_is_listed(shop):
    ways = [
        lambda session: session.enqueue(shop.task),
        lambda session: session.enqueue_many(shop.task, [{}]),
        lambda session: session.add(shop.Job(task="noop")),
        lambda session: session.publish(shop.topic, 1),
        lambda session: session.enqueue(shop.Email()),
        lambda session: shop.jobs.schedule(session, "daily", shop.task, every=86_400),
    ]

    def commit(way):
        with QueueSession(shop.engine) as session, session.begin():
            way(session)

    for way in ways:
        with pytest.raises(ArgumentError, match=r"schema 'public'.*schema_translate_map"):
            commit(way)
    commit(lambda session: session.add(shop.Tenant(schema="public")))
    for way in ways:
        commit(way)
    shop.jobs.worker(burst=True).run()
    with QueueSession(shop.engine) as session:
        assert shop.jobs.counts(session)["done"] == 4


def test_a_search_path_may_lead_to_the_tenant(shop):
    with QueueSession(shop.engine) as session, session.begin():
        session.execute(text("CREATE SCHEMA acme; SET LOCAL search_path = acme"))
        shop.Job.metadata.create_all(session.connection(), checkfirst=False)
        session.add(shop.Tenant(schema="acme"))
        session.enqueue(shop.task)
    with shop.engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM acme.jobs")) == 1


def test_a_second_queue_may_serve_the_default_schema(shop):
    own = JobQueue(shop.Job, shop.engine)
    with QueueSession(shop.engine) as session:
        job = session.enqueue(own.task(name="one")(lambda: 1))
        session.commit()
        own.worker(burst=True).run()
        assert own.wait(session, job) == 1
