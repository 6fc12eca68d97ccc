"""A job exists exactly when the work around it committed."""

import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine, event, func, select
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.orm import Session

from sqla_queue import ArgumentError, QueueSession, TransactionError, enqueue
from sqla_queue.testing.postgres import scratch_database
from tests.support.app import Base, Job, Order


@pytest.fixture
def note(app):
    @app.jobs.task
    def note(number: int = 0, order: Order | None = None): ...

    return note


def numbers(app):
    return app.sql("SELECT (payload ->> 'number')::int FROM jobs ORDER BY id")


def test_enqueue_does_no_io_and_flush_gives_the_id(app, note):
    with Session(app.engine) as session:
        handle = enqueue(session, note, 1)
        assert (handle.id, app.engine.pool.checkedout()) == (None, 0)
        session.flush()
        assert handle.id == 1
        assert not session.dirty
        assert list(session) == []
        assert numbers(app) == []


def test_queries_autoflush_jobs(app, note):
    with app.Session() as session:
        session.enqueue(note, 1)
        assert session.scalar(select(func.count(Job.id))) == 1


@pytest.mark.parametrize("is_flushed", [False, True])
@pytest.mark.parametrize("ending", ["rollback", "close", "invalidate", "reset"])
def test_job_does_not_outlive_its_transaction(app, note, ending, is_flushed):
    with app.Session() as session:
        session.enqueue(note, 1)
        if is_flushed:
            session.flush()
        getattr(session, ending)()
        session.enqueue(note, 2)
        session.commit()
    assert numbers(app) == [2]


STEPS = ["enqueue", "enqueue", "add", "flush", "nest", "release", "undo", "commit", "rollback"]


@settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from([*STEPS, "expunge", "expire", "bulk"]), max_size=25))
def test_any_nesting_of_savepoints(app, note, steps):
    app.sql("DELETE FROM jobs")
    committed, levels, savepoints = [], [[]], []
    with app.Session() as session:
        for number, step in enumerate([*steps, "commit"]):
            if step == "enqueue":
                session.enqueue(note, number)
                levels[-1].append(number)
            elif step == "bulk":
                session.enqueue_many(note, [{"number": number}])
                levels[-1].append(number)
            elif step == "add":
                session.add(Order())
            elif step in ("expunge", "expire"):
                getattr(session, f"{step}_all")()
            elif step == "flush":
                session.flush()
            elif step == "nest":
                savepoints.append(session.begin_nested())
                levels.append([])
            elif step == "release" and savepoints:
                savepoints.pop().commit()
                levels[-2].extend(levels.pop())
            elif step == "undo" and savepoints:
                savepoints.pop().rollback()
                levels.pop()
            elif step in ("commit", "rollback"):
                getattr(session, step)()
                committed += [n for level in levels for n in level if step == "commit"]
                levels, savepoints = [[]], []
    assert numbers(app) == committed


def test_failed_flush_takes_the_job_with_it(app, note):
    app.sql("INSERT INTO orders VALUES (1, '', 0)")
    with app.Session() as session:
        session.add(Order(id=1))
        session.enqueue(note, 1)
        with pytest.raises(IntegrityError):
            session.flush()
        with pytest.raises(TransactionError, match="rollback"):
            session.enqueue(note, 2)
        session.rollback()
        session.enqueue(note, 3)
        with contextlib.suppress(IntegrityError), session.begin_nested():
            session.add(Order(id=1))
            session.enqueue(note, 4)
        session.commit()
    assert numbers(app) == [3]


def test_job_that_the_database_rejects_fails_the_commit(app, note):
    app.sql("ALTER TABLE jobs ADD CHECK (tenant_id > 0)")
    with app.Session() as session:
        session.add(Order())
        session.flush()
        session.enqueue(note.using(columns={"tenant_id": -1}))
        with pytest.raises(IntegrityError):
            session.flush()
        with pytest.raises(DBAPIError):
            session.commit()
    assert app.sql("SELECT count(*) FROM orders") == [0]


@pytest.mark.parametrize(
    "name", ["before_flush", "after_flush", "after_flush_postexec", "before_commit"]
)
def test_enqueue_from_a_session_event(app, note, name):
    with app.Session() as session:
        event.listen(session, name, lambda *_: session.enqueue(note, 2), once=True)
        session.add(Order())
        session.enqueue(note, 1)
        session.commit()
    assert numbers(app) == [1, 2]


def test_enqueue_from_a_mapper_event_with_the_new_row(app, note):
    def after_insert(_, __, order):
        enqueue(Session.object_session(order), note, 1, order)

    event.listen(Order, "after_insert", after_insert)
    try:
        with app.Session.begin() as session:
            session.add(Order(id=7))
    finally:
        event.remove(Order, "after_insert", after_insert)
    assert app.sql("SELECT payload FROM jobs") == [{"number": 1, "order": 7}]


def test_savepoint_inside_a_flush_does_not_take_an_earlier_job(app, note):
    with app.Session() as session:
        event.listen(
            session, "before_flush", lambda *_: session.begin_nested().rollback(), once=True
        )
        session.execute(select(1))
        session.add(Order())
        session.enqueue(note, 1)
        session.commit()
    assert numbers(app) == [1]


def test_enqueue_after_the_commit_is_refused_rather_than_lost(app, note):
    with app.Session() as session:
        event.listen(session, "after_commit", lambda _: session.enqueue(note, 1))
        with pytest.raises(TransactionError, match="before_commit"):
            session.commit()


def test_instance_that_left_the_session_fails_the_commit(app, note):
    with app.Session() as session:
        session.add(order := Order())
        session.enqueue(note, order=order)
        session.expunge(order)
        with pytest.raises(ArgumentError, match=r"'order'.*left the session"):
            session.commit()


def test_session_inside_an_outer_transaction(app, note):
    with app.engine.connect() as connection:
        connection.begin()
        with QueueSession(connection, join_transaction_mode="create_savepoint") as session:
            session.enqueue(note, 1)
            session.commit()
        assert connection.scalar(select(func.count(Job.id))) == 1
    assert numbers(app) == []


@pytest.mark.parametrize(("ending", "expected"), [("commit", [1]), ("rollback", [])])
def test_two_phase_commit_across_binds(app, note, server_url, ending, expected):
    if app.sql("SHOW max_prepared_transactions") == ["0"]:
        pytest.skip("The given server allows no prepared transactions")
    with scratch_database(server_url) as other_url:
        other = create_engine(other_url.set(drivername=app.url.drivername))
        Base.metadata.create_all(other)
        with QueueSession(binds={Job: app.engine, Order: other}, twophase=True) as session:
            session.add(order := Order())
            session.enqueue(note, 1, order)
            session.prepare()
            getattr(session, ending)()
        with other.connect() as connection:
            assert connection.scalars(select(Order.id)).all() == expected
            assert connection.scalars(select(Job.id)).all() == []
        other.dispose()
    assert numbers(app) == expected


async def test_async_session(app, async_app, note):
    async with async_app.Session() as session:
        session.enqueue(note, 1)
        await session.rollback()
        handle = session.enqueue(note, 2)
        await session.flush()
        assert handle.id is not None
        async with session.begin_nested() as savepoint:
            session.enqueue(note, 3)
            await savepoint.rollback()
        await session.commit()
    assert numbers(app) == [2]


def test_busy_producer_does_not_notify_in_every_transaction(app, note, monkeypatch):
    monkeypatch.setattr("sqla_queue.jobs.notify._PER_SECOND", 0)
    statements = []
    event.listen(app.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    for number in range(30):
        app.enqueue(note, number)
    assert sum("pg_notify" in statement for statement in statements) == 5
    assert len(statements) == 30
