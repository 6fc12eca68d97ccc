"""One waiting job per task and key."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from sqla_queue import ArgumentError, Context, Limit, QueueSession
from tests.support.app import Job, Order
from tests.support.waiting import lock_waits, wait_until


@pytest.fixture
def sync(app):
    @app.jobs.task(backoff=0)
    def sync(ctx: Context, account: int = 0, full: bool = False) -> int:
        return ctx.session.scalar(select(func.count(Order.id)))

    return sync


def test_duplicate_gets_the_existing_id(app, sync):
    first = app.enqueue(sync.using(unique="a"))
    with app.Session.begin() as session:
        session.add(Order())
        handles = [session.enqueue(sync.using(unique=key)) for key in "abb"]
    assert [handle.duplicate for handle in handles] == [True, False, True]
    assert (handles[0].id, handles[2].id) == (first, handles[1].id)
    assert app.counts() == {"pending": 2}
    assert app.sql("SELECT count(*) FROM orders") == [1]


def test_arguments_are_the_key_however_they_are_spelled(app, sync):
    once = sync.using(unique=True)
    ids = [app.enqueue(once, 1), app.enqueue(once, full=False, account=1), app.enqueue(once, 2)]
    assert ids[0] == ids[1] != ids[2]


def test_keys_are_per_task_and_of_any_length(app, sync):
    @app.jobs.task
    def other(): ...

    key = "".join(map(str, range(3000)))
    ids = [app.enqueue(task.using(unique=key)) for task in (sync, other, sync)]
    assert ids[0] == ids[2] != ids[1]


def test_bulk_enqueue_drops_duplicates(app, sync):
    ids = app.enqueue_many(sync.using(unique=True), ({"account": n % 700} for n in range(2100)))
    assert ids[:700] == ids[700:1400] == ids[1400:]
    assert app.counts() == {"pending": 700}


@pytest.mark.parametrize(("until", "jobs"), [("started", 2), ("finished", 1)])
def test_request_while_it_runs(app, sync, until, jobs):
    once = sync.using(unique="a", unique_until=until)
    app.enqueue(once)
    with app.Session.begin() as session:
        (running,) = session.claim(Job)
    assert len({app.enqueue(once), app.enqueue(once), running_id(app)}) == jobs
    with app.Session.begin() as session:
        session.complete(running)
    app.enqueue(once)
    assert app.counts() == {"done": 1, "pending": 1}


def running_id(app):
    return app.sql("SELECT id FROM jobs WHERE status = 'processing'")[0]


@pytest.mark.parametrize(
    ("first_ends_with", "is_duplicate"), [("rollback", False), ("commit", True)]
)
def test_two_transactions_leave_one_job(app, sync, first_ends_with, is_duplicate):
    def second():
        with app.Session.begin() as session:
            return session.enqueue(sync.using(unique="a"))

    with app.Session() as first, ThreadPoolExecutor() as pool:
        first.enqueue(sync.using(unique="a"))
        first.flush()
        handle = pool.submit(second)
        wait_until(lambda: lock_waits(app))
        getattr(first, first_ends_with)()
        assert handle.result().duplicate is is_duplicate
    assert app.counts() == {"pending": 1}


def test_waiting_job_sees_the_data_of_a_duplicates_transaction(app, sync):
    job = app.enqueue(sync.using(unique="a"))
    with app.Session.begin() as session:
        session.add(Order())
        assert (handle := session.enqueue(sync.using(unique="a"))).id is None
        session.flush()
        assert handle.duplicate
        app.enqueue(sync.using(unique="a"))  # another duplicate doesn't wait for this one
        app.work()
        assert app.get(job).status == "pending"
    app.work()
    assert app.get(job).result == 1


def test_duplicate_of_a_job_that_is_being_claimed_is_queued_again(app, sync):
    first = app.enqueue(sync.using(unique="a"))
    with app.Session() as claimer, ThreadPoolExecutor() as pool:
        claimer.claim(Job)
        second = pool.submit(app.enqueue, sync.using(unique="a"))
        wait_until(lambda: lock_waits(app))
        claimer.commit()
        assert second.result() != first


def test_opposite_orders_fail_neither_transaction(app, sync):
    both_hold_one = threading.Barrier(2)

    def enqueue(keys):
        with app.Session.begin() as session:
            session.add(Order())
            for key in keys:
                session.enqueue(sync.using(unique=key))
                session.flush()
                if key == keys[0]:
                    both_hold_one.wait()

    with ThreadPoolExecutor() as pool:
        list(pool.map(enqueue, ["ab", "ba"]))
    assert app.sql("SELECT count(*) FROM orders") == [2]
    assert app.sql("SELECT unique_key FROM jobs WHERE unique_key > '' ORDER BY 1") == ["a", "b"]


def test_duplicate_does_not_fail_a_repeatable_read_transaction(app, sync):
    with QueueSession(app.engine.execution_options(isolation_level="REPEATABLE READ")) as session:
        session.add(Order())
        session.flush()
        app.enqueue(sync.using(unique="a"))
        handle = session.enqueue(sync.using(unique="a"))
        session.commit()
    assert app.get(handle.id).status == "pending"
    assert app.sql("SELECT count(*) FROM orders") == [1]


@pytest.mark.parametrize("cause", ["fail", "lapse", "die and retry"])
def test_returning_job_does_not_collide_with_a_newer_one(app, sync, cause):
    once = sync.using(unique="a", max_attempts=1 if cause == "die and retry" else 5)
    older = app.enqueue(once)
    with app.Session.begin() as session:
        (running,) = session.claim(Job, lease=0.001)
    app.enqueue(once)
    if cause != "lapse":
        with app.Session.begin() as session:
            session.fail(running, "no", backoff=0)
            app.jobs.retry(session, older)
    app.work()
    assert app.counts() == {"done": 2}


def test_dead_job_frees_its_key(app):
    @app.jobs.task(max_attempts=1, unique=True, unique_until="finished")
    def broken():
        raise ValueError

    dead = app.enqueue(broken)
    app.work()
    assert app.enqueue(broken) != dead
    with app.Session.begin() as session:
        assert app.jobs.retry(session, dead) == 1


def test_key_of_an_unsaved_object_is_refused(sync):
    with pytest.raises(ArgumentError, match="flush"):
        sync.using(unique=Order().id)


def test_job_that_duplicates_hold_back_for_long_stops_attracting_more(app, sync):
    busy = sync.using(unique="a")
    job = app.enqueue(busy)
    with app.Session() as producer:
        producer.enqueue(busy)
        producer.flush()
        with app.jobs.worker():
            wait_until(lambda: app.enqueue(busy) != job)
            assert app.get(job).status == "pending"
            producer.commit()
            wait_until(lambda: app.get(job).status == "done")


def test_job_with_other_parents_is_no_duplicate(app, sync):
    first, second = app.enqueue(sync), app.enqueue(sync)
    ids = [app.enqueue(sync.using(unique=True, after=parent)) for parent in (first, second, first)]
    assert ids[0] == ids[2] != ids[1]


def test_held_job_of_a_limited_task_blocks_no_plain_job(app, sync):
    limited = app.jobs.task(name="limited", limit=Limit(running=1))(lambda: None)
    held = limited.using(unique="a", delay=0.001)
    app.enqueue(held)
    plain = app.enqueue(sync.using(delay=0.001))
    with app.Session.begin() as session:
        session.enqueue(held)
        session.flush()
        app.work()
        assert app.get(plain).status == "done"
