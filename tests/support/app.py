"""A small application with both kinds of queue, built afresh for each test."""

import os

from sqlalchemy import ForeignKey, create_engine, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, sessionmaker

from sqla_queue import AsyncQueueSession, JobMixin, JobQueue, QueueMixin, QueueSession, RowQueue

SYNC_DRIVER = os.environ.get("SQLA_QUEUE_TEST_SYNC_DRIVER", "psycopg")
ASYNC_DRIVER = os.environ.get("SQLA_QUEUE_TEST_ASYNC_DRIVER", "psycopg")


class Base(DeclarativeBase):
    pass


class Job(JobMixin, Base):
    __tablename__ = "jobs"
    tenant_id: Mapped[int | None]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(default="someone@example.com")
    receipts: Mapped[int] = mapped_column(default=0)


class Effect(Base):
    """Something a handler wrote. No constraint stops it from being written twice."""

    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int]


class Email(QueueMixin, Base):
    __tablename__ = "emails"
    id: Mapped[int] = mapped_column(primary_key=True)
    region: Mapped[str] = mapped_column(default="eu")
    status: Mapped[str] = mapped_column(default="draft")
    order_id: Mapped[int | None] = mapped_column(ForeignKey("orders.id"))
    order: Mapped[Order | None] = relationship()


class App:
    def __init__(self, url):
        self.url = url.set(drivername=f"postgresql+{SYNC_DRIVER}")
        self.engine = create_engine(self.url)
        self.Session = sessionmaker(self.engine, class_=QueueSession)
        self.jobs = JobQueue(Job, self.engine)
        self.emails = RowQueue(Email, self.engine)

    def enqueue(self, task, /, *args, **kwargs):
        """Commit one job, and return its id."""
        with self.Session.begin() as session:
            handle = session.enqueue(task, *args, **kwargs)
        return handle.id

    def enqueue_many(self, task, calls):
        with self.Session.begin() as session:
            return list(session.enqueue_many(task, calls))

    def work(self, **options):
        """Work the job queue until nothing is due."""
        self.jobs.worker(burst=True, **options).run()

    def get(self, job_id):
        with self.Session() as session:
            return self.jobs.get(session, job_id)

    def counts(self):
        """The statuses that have jobs."""
        with self.Session() as session:
            return {status: count for status, count in self.jobs.counts(session).items() if count}

    def sql(self, statement, **parameters):
        """Commit a statement, and return its first column."""
        with self.engine.begin() as connection:
            result = connection.execute(text(statement), parameters)
            return result.scalars().all() if result.returns_rows else None

    def effects(self):
        return self.sql("SELECT number FROM effects ORDER BY number")


class AsyncApp:
    def __init__(self, url):
        self.engine = create_async_engine(url.set(drivername=f"postgresql+{ASYNC_DRIVER}"))
        self.Session = async_sessionmaker(self.engine, class_=AsyncQueueSession)
        self.jobs = JobQueue(Job, self.engine)
