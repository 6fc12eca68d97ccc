"""A handler's changes are stored as a flush would store them, whatever the model."""

import uuid

import pytest
import sqlmodel
from sqlalchemy import (
    Float,
    ForeignKey,
    Integer,
    String,
    TypeDecorator,
    create_engine,
    func,
    type_coerce,
)
from sqlalchemy.dialects.postgresql import BYTEA
from sqlalchemy.orm import DeclarativeBase, mapped_column, registry, relationship

from sqla_queue import JobQueue
from tests.support.app import Job, Order
from tests.support.waiting import wait_until


class Prefixed(TypeDecorator):
    impl = String
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return f"sealed {value}"

    def process_result_value(self, value, dialect):
        return value.removeprefix("sealed ")


class EncodedByServer(TypeDecorator):
    impl = BYTEA
    cache_ok = True

    def bind_expression(self, value):
        return func.convert_to(type_coerce(value, String), "utf8")

    def column_expression(self, column):
        return func.convert_from(column, "utf8", type_=String)


class Money:
    def __init__(self, cents):
        self.cents = cents


class MoneyType(TypeDecorator):
    impl = Integer
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value.cents

    def process_result_value(self, value, dialect):
        return Money(value)


@pytest.fixture
def Base():
    class Base(DeclarativeBase):
        pass

    return Base


def run(app, task, instance, times=1):
    type(instance).metadata.create_all(app.engine)
    with app.Session.begin() as session:
        session.add(instance)
        session.enqueue_many(task, [{"row": instance}] * times)
    app.work()
    assert app.counts() == {"done": times}


@pytest.mark.parametrize(
    ("type_", "first", "change", "stored"),
    [
        (String().with_variant(Prefixed(), "postgresql"), "a", lambda v: v + "b", "sealed ab"),
        (EncodedByServer(), "a", lambda v: v + "b", r"\x6162"),
        (MoneyType(), Money(1), lambda v: Money(v.cents + 1), "2"),
        (Float(), float("nan"), lambda v: 1.5, "1.5"),
    ],
    ids=["variant", "SQL expressions", "no equality", "NaN"],
)
def test_a_value_of_any_type_is_changed_in_one_run(app, Base, type_, first, change, stored):
    class Thing(Base):
        __tablename__ = "things"
        id = mapped_column(Integer, primary_key=True)
        value = mapped_column(type_)

    runs = []

    @app.jobs.task(max_attempts=1)
    def work(row: Thing):
        runs.append(1)
        row.value = change(row.value)

    run(app, work, Thing(value=first))
    assert (app.sql("SELECT value::text FROM things"), runs) == ([stored], [1])


@pytest.mark.parametrize(("declared", "created"), [(String, "uuid"), (EncodedByServer, "bytea")])
def test_a_key_that_no_array_can_hold_is_still_checked(app, Base, declared, created):
    class Thing(Base):
        __tablename__ = "things"
        id = mapped_column(declared, primary_key=True)
        count = mapped_column(Integer, default=0)

    app.sql(f"CREATE TABLE things (id {created} PRIMARY KEY, count int)")
    app.engine = create_engine(app.url.set(drivername="postgresql+psycopg2"))
    app.Session.configure(bind=app.engine)
    app.jobs = JobQueue(Job, app.engine)

    @app.jobs.task(max_attempts=1)
    def work(row: Thing):
        row.count += 1

    run(app, work, Thing(id=str(uuid.uuid4())), times=20)
    assert app.sql("SELECT count FROM things") == [20]


def test_deleting_a_relationship_clears_its_key(app, Base):
    class Parent(Base):
        __tablename__ = "parents"
        id = mapped_column(Integer, primary_key=True)

    class Child(Base):
        __tablename__ = "children"
        id = mapped_column(Integer, primary_key=True)
        parent_id = mapped_column(ForeignKey(Parent.id))
        parent = relationship(Parent, lazy="joined")

    @app.jobs.task
    def work(row: Child):
        del row.parent

    run(app, work, Child(parent=Parent()))
    assert app.sql("SELECT parent_id FROM children") == [None]


def test_what_model_dump_reads_is_checked(app):
    class Model(sqlmodel.SQLModel, registry=registry()):
        pass

    class Counter(Model, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        count: int = 0

    @app.jobs.task
    def work(row: Counter):
        row.count = row.model_dump()["count"] + 1

    run(app, work, Counter(), times=30)
    assert app.sql("SELECT count FROM counter") == [30]


def test_slow_writes_go_side_by_side(app):
    app.sql(
        "CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN PERFORM pg_sleep(0.3); RETURN NEW; END $$"
    )
    app.sql("CREATE TRIGGER slow BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION slowly()")

    @app.jobs.task
    def work(order: Order):
        order.receipts += 1

    with app.Session.begin() as session:
        session.add_all(orders := [Order() for _ in range(30)])
        session.enqueue_many(work, [{"order": order} for order in orders])
    sleeping = """
        SELECT pid FROM pg_stat_activity
        WHERE wait_event = 'PgSleep' AND datname = current_database()
    """
    with app.jobs.worker(burst=True):
        wait_until(lambda: len(app.sql(sleeping)) >= 5)
    assert app.sql("SELECT DISTINCT receipts FROM orders") == [1]
