"""`drain()` keeps the same writes as a worker does, whichever session commits them."""

import pytest
from sqlalchemy import select
from sqlalchemy.orm import scoped_session, sessionmaker

from sqla_queue import Context, JobQueue, QueueSession
from sqla_queue.testing import drain
from tests.support.app import Effect, Email, Job, Order

# Each word is a session and what it does. A write is numbered by its place.
SCRIPTS = [
    "job.write job.commit job.write fail",
    "job.write job.commit job.write job.rollback job.write",
    "job.write own.write own.commit fail",
    "job.write own.write own.commit own.write own.commit job.rollback job.write",
    "job.write own.link own.commit fail",
    "job.write own.sql own.commit own.enqueue own.commit fail",
    "job.commit own.write job.write own.commit fail",
    "job.commit own.write job.write own.rollback",
    "job.commit own.write own.rollback job.write",
    "job.commit own.write own.close",
    "own.write job.write job.commit own.rollback fail",
    "own.write job.write job.rollback own.commit",
    "own.read job.write own.close",
    "job.commit own.write own.commit own.read fail",
    "own.write own.commit own.write job.write",
    "own.write other.write own.commit other.rollback fail",
]


def define(bind, own_session):
    jobs = JobQueue(Job, bind)
    later = jobs.task(name="later")(lambda number: None)

    @jobs.task(commits=True, max_attempts=1)
    def play(ctx: Context, order: Order, script: int):
        sessions = {"job": ctx.session, "own": own_session(), "other": own_session()}
        for place, word in enumerate(SCRIPTS[script].split(), 100 * script):
            if word == "fail":
                raise ValueError("planned")
            session, action = sessions[word.split(".")[0]], word.split(".")[1]
            if action == "write":
                session.add(Effect(number=place))
            elif action == "link":
                session.add_all(Email(order=Order(), region=str(place)) for _ in range(2))
            elif action == "sql":
                session.connection().execute(Effect.__table__.insert().values(number=place))
            elif action == "enqueue":
                session.enqueue(later.using(delay=60), place)
            elif action == "read":
                session.scalar(select(Effect.id))
            else:
                getattr(session, action)()
            if action in ("write", "link"):
                session.flush()

    return jobs, play


def enqueue_all(session, play):
    session.add(order := Order())
    for script in range(len(SCRIPTS)):
        session.enqueue(play, order, script)
    session.commit()


def outcome(session, jobs):
    return {
        "effects": sorted(session.scalars(select(Effect.number))),
        "emails": session.scalars(select(Email.region).join(Order)).all(),
        "jobs": [(job.task, job.status, job.last_error) for job in jobs.find(session)],
    }


@pytest.mark.parametrize("mode", ["create_savepoint", "conditional_savepoint"])
def test_drain_keeps_what_a_worker_keeps(app, mode):
    opened = []

    def noting(maker):
        return lambda: opened.append(maker()) or opened[-1]

    def close_all():
        while opened:
            opened.pop().close()

    with app.engine.connect() as connection, connection.begin() as test:
        maker = sessionmaker(connection, class_=QueueSession, join_transaction_mode=mode)
        jobs, play = define(maker, noting(maker))
        with maker() as session:
            enqueue_all(session, play)
            drain(session, jobs, raise_errors=False)
            close_all()
            drained = outcome(session, jobs)
        test.rollback()

    jobs, play = define(app.Session, noting(app.Session))
    with app.Session() as session:
        enqueue_all(session, play)
        jobs.worker(burst=True, concurrency=1).run()
        close_all()
        assert drained == outcome(session, jobs)
    assert drained["effects"][:3] == [0, 100, 104]


@pytest.mark.parametrize("joins", [False, True], ids=["its own", "scoped=True"])
def test_services_may_commit_the_scoped_session_that_the_test_uses(app, joins):
    with app.engine.connect() as connection, connection.begin() as test:
        options = {"class_": QueueSession, "join_transaction_mode": "create_savepoint"}
        db = scoped_session(sessionmaker(connection, **options))
        jobs = JobQueue(Job, db, scoped=joins, commits=True)

        @jobs.task(max_attempts=2, backoff=0)
        def deliver(ctx: Context, order: Order):
            db.add(Effect(number=ctx.attempt))
            db.commit()
            order.receipts += 1
            ctx.session.flush()
            if ctx.attempt == 1:
                raise ValueError

        db.add(order := Order())
        db().enqueue(deliver, order)
        assert [job.status for job in drain(db, jobs, raise_errors=False)] == ["pending", "done"]
        assert (sorted(db.scalars(select(Effect.number))), order.receipts) == ([1, 2], 1)
        db.remove()
        test.rollback()
