"""Models that declare a stand-in schema, as in `schema_translate_map={"tenant": name}`."""

import enum

from sqlalchemy import Enum, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.schema import CreateSchema

from sqla_queue import AsyncContext, Context, JobMixin, JobQueue, QueueSession
from sqla_queue.worker.tenants import scout
from tests.support.app import SYNC_DRIVER
from tests.support.waiting import wait_until


class Base(DeclarativeBase):
    pass


class Mood(enum.Enum):
    calm = 1
    glad = 2


class Chore(JobMixin, Base):
    __tablename__ = "chores"
    __table_args__ = ({"schema": "tenant"},)


class Account(Base):
    __tablename__ = "accounts"
    __table_args__ = ({"schema": "tenant"},)
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]
    mood: Mapped[Mood] = mapped_column(Enum(Mood, schema="tenant"), default=Mood.calm)


class Ledger(Base):
    __tablename__ = "shared_ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]


def test_only_the_declared_schema_is_translated(url, monkeypatch):
    monkeypatch.setattr(scout, "_POLL_EVERY", 3600)
    monkeypatch.setattr(scout.Scout, "ask", lambda _: None)
    engine = create_engine(url.set(drivername=f"postgresql+{SYNC_DRIVER}"))
    amounts = {"acme": 1, "Bolt 100%": 10, "tenant": 100}
    jobs = JobQueue(Chore, engine, schemas=amounts)
    engines = {
        name: engine.execution_options(schema_translate_map={"tenant": name}) for name in amounts
    }

    @jobs.task
    async def cheer(ctx: AsyncContext, account: Account):
        account.mood = Mood.glad
        account.total += amounts[ctx.schema]

    @jobs.task
    def book(ctx: Context, account: Account, ledger: Ledger):
        ledger.total += amounts[ctx.schema]
        ctx.session.enqueue(cheer, account)

    def account_of(name):
        with QueueSession(engines[name]) as session:
            account = session.get(Account, 1)
            return account.total, account.mood

    for name, its in engines.items():
        with QueueSession(its) as session, session.begin():
            session.execute(CreateSchema(name))
            Base.metadata.create_all(session.connection())
            session.add(Account(id=1, total=0))
            session.merge(Ledger(id=1, total=0))
    with jobs.worker():
        for its in engines.values():
            with QueueSession(its) as session, session.begin():
                for _ in range(5):
                    session.enqueue(book, session.get(Account, 1), session.get(Ledger, 1))
        for name, amount in amounts.items():
            wait_until(lambda n=name, a=amount: account_of(n) == (5 * a, Mood.glad))
    with QueueSession(engine) as session:
        assert session.get(Ledger, 1).total == 555
    engine.dispose()
