"""Enqueueing many jobs at once."""

import tracemalloc
from typing import Any
from uuid import uuid4

import msgspec
import pytest
from sqlalchemy import CHAR, String, TypeDecorator, Uuid, func
from sqlalchemy.dialects.postgresql import ARRAY, BIT, DOMAIN
from sqlalchemy.exc import DataError
from sqlalchemy.orm import DeclarativeBase, mapped_column

from sqla_queue import ArgumentError, JobMixin, JobQueue
from tests.support.app import Order


@pytest.fixture
def note(app):
    @app.jobs.task
    def note(number: int, text: str = ""): ...

    return note


def test_more_jobs_than_a_statement_has_parameters(app, note):
    task = note.using(queue="bulk", priority=2, delay=60, columns={"tenant_id": 7})
    ids = app.enqueue_many(task, ({"number": n} for n in range(70_000)))
    assert ids == app.sql(
        "SELECT id FROM jobs WHERE (queue, priority, tenant_id) = ('bulk', 2, 7) "
        "AND run_at - enqueued_at = '60s' ORDER BY (payload ->> 'number')::int"
    )
    assert len(ids) == 70_000


def test_memory_is_bounded_by_bytes(app, note):
    tracemalloc.start()
    app.enqueue_many(note, ({"number": n, "text": "x" * 100_000} for n in range(1000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * 2**20
    assert app.counts() == {"pending": 1000}


@pytest.mark.parametrize("bad", [0, 30, 12_000])
def test_one_bad_item_enqueues_none_and_keeps_the_rest_of_the_transaction(app, note, bad):
    with app.Session.begin() as session:
        session.add(Order())
        session.enqueue(note, -1)
        calls = ({"number": "x" if n == bad else n} for n in range(12_001))
        with pytest.raises(ArgumentError, match=f"Item {bad}: Argument 'number'"):
            session.enqueue_many(note, calls)
    assert app.sql("SELECT count(*) FROM orders UNION ALL SELECT count(*) FROM jobs") == [1, 1]


def test_rollback_and_nothing(app, note):
    with app.Session() as session:
        assert len(session.enqueue_many(note, [])) == 0
        assert len(session.enqueue_many(note, [{"number": 1}])) == 1
    assert app.counts() == {}


def test_generator_that_reuses_its_dict(app, note):
    def calls():
        call = {}
        for call["number"] in range(3):
            yield call

    app.enqueue_many(note, calls())
    assert app.sql("SELECT payload -> 'number' FROM jobs ORDER BY id") == [0, 1, 2]


def test_items_must_be_dicts(app, note):
    with pytest.raises(ArgumentError, match="dict of keyword arguments"):
        app.enqueue_many(note, [1, 2])


def test_unsaved_rows_as_arguments(app):
    @app.jobs.task
    def send(order: Order):
        order.receipts += 1

    with app.Session.begin() as session:

        def calls():
            for _ in range(40):
                session.add(order := Order())
                yield {"order": order}

        session.enqueue_many(send, calls())
    app.work()
    assert app.sql("SELECT receipts FROM orders") == [1] * 40


def test_refusal_keeps_what_the_generator_itself_wrote(app, note):
    with app.Session.begin() as session:

        def calls():
            yield from ({"number": n} for n in range(12_000))
            session.add(Order())
            session.flush()
            yield {"number": "x"}

        with pytest.raises(ArgumentError):
            session.enqueue_many(note, calls())
    assert app.sql("SELECT count(*) FROM orders UNION ALL SELECT count(*) FROM jobs") == [1, 0]


def test_text_that_is_too_long_for_its_column_is_not_cut(app):
    class Base(DeclarativeBase):
        pass

    class Short(JobMixin, Base):
        __tablename__ = "short"
        region = mapped_column(String(3))

    Base.metadata.create_all(app.engine)
    task = JobQueue(Short, app.engine).task(name="any")(lambda: None)
    with pytest.raises(DataError, match="too long"):
        app.enqueue_many(task.using(columns={"region": "europe"}), [{}])


@pytest.mark.parametrize(
    ("type_", "fitting", "too_long"),
    [
        (ARRAY(String(3)), [["eu", None]], [["eu", "europe"]]),
        (DOMAIN("region", String(3)), "eur", "europe"),
        (BIT(3), "101", "10101"),
    ],
)
def test_a_value_that_a_cast_would_cut_is_refused(app, type_, fitting, too_long):
    class Base(DeclarativeBase):
        pass

    class Cast(JobMixin, Base):
        __tablename__ = "casts"
        region = mapped_column(type_)

    jobs = JobQueue(Cast, app.engine)
    task = jobs.task(name="any")(lambda: None)
    task.using(columns={"region": fitting})
    with pytest.raises(ArgumentError, match="'region' takes at most 3"):
        task.using(columns={"region": too_long})
    with app.Session() as session, pytest.raises(ArgumentError, match="takes at most 3"):
        session.publish(jobs.topic("news", int), 1, columns={"region": too_long})


class Shouted(TypeDecorator):
    impl = String(3)
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value.upper()

    def bind_expression(self, value):
        return func.reverse(value)


class Guid(TypeDecorator):
    impl = CHAR(32)
    cache_ok = True

    def load_dialect_impl(self, dialect):
        return dialect.type_descriptor(Uuid() if dialect.name == "postgresql" else CHAR(32))


def test_decorated_columns_are_converted_and_never_cut(app):
    class Base(DeclarativeBase):
        pass

    class Decorated(JobMixin, Base):
        __tablename__ = "decorated"
        region = mapped_column(Shouted)
        trace = mapped_column(Guid)

    Base.metadata.create_all(app.engine)
    task, trace = JobQueue(Decorated, app.engine).task(name="any")(lambda: None), uuid4()
    app.enqueue_many(task.using(columns={"region": "eu", "trace": trace}), [{}])
    assert app.sql("SELECT region || ' ' || trace FROM decorated") == [f"UE {trace}"]
    with pytest.raises(DataError, match="too long"):
        app.enqueue_many(task.using(columns={"region": "europe", "trace": trace}), [{}])


def test_ids_that_other_producers_interrupt_are_all_returned(app):
    task = app.jobs.task(name="note")(lambda number: None)
    app.sql("ALTER TABLE jobs ALTER id SET INCREMENT BY 2")  # as if somebody took every other id
    ids = app.enqueue_many(task, [{"number": number} for number in range(5)])
    assert ids == app.sql("SELECT id FROM jobs ORDER BY payload->'number'")
    assert len(ids) == 5


def test_line_breaks_in_a_payload_do_not_split_it(app):
    @app.jobs.task
    def note(value: Any) -> None: ...

    app.enqueue_many(note, [{"value": "a\nb"}, {"value": msgspec.Raw(b"[1,\n2]")}])
    assert app.sql("SELECT payload->'value' FROM jobs ORDER BY id") == ["a\nb", [1, 2]]


def test_sql_default_is_evaluated_for_each_job(app):
    class Base(DeclarativeBase):
        pass

    class Job(JobMixin, Base):
        __tablename__ = "marked"
        mark = mapped_column(Uuid, default=func.gen_random_uuid())

    Base.metadata.create_all(app.engine)
    app.enqueue_many(JobQueue(Job, app.engine).task(name="noop")(lambda: None), [{}] * 3)
    assert app.sql("SELECT count(DISTINCT mark) FROM marked") == [3]
