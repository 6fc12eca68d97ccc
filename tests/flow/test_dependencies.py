"""Jobs that run after others."""

import pytest
from sqlalchemy import true

from sqla_queue import ArgumentError, AsyncContext, Context
from tests.support.app import Job
from tests.support.waiting import wait_until


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def add(app, broken):
    @app.jobs.task(max_attempts=1)
    def add(ctx: Context, number: int = 0) -> int:
        assert number not in broken
        return number + sum(ctx.parent_results().values())

    return add


def leftovers(app):
    return app.sql("SELECT count(*) FROM jobs_dependencies UNION SELECT count(*) FROM jobs_signals")


def test_diamond_in_one_transaction_passes_results_down(app, add):
    with app.Session.begin() as session:
        top = session.enqueue(add, 1)
        sides = [session.enqueue(add.using(after=[top]), number) for number in (10, 100)]
        bottom = session.enqueue(add.using(after=sides), 1000)
    app.work()
    assert app.get(bottom).result == 1112
    assert leftovers(app) == [0]


def test_batch_with_a_callback_and_fan_out(app):
    @app.jobs.task
    def part(number: int) -> int:
        return number

    @app.jobs.task
    async def total(ctx: AsyncContext) -> int:
        return sum((await ctx.parent_results()).values())

    with app.Session.begin() as session:
        parts = session.enqueue_many(part, ({"number": n} for n in range(4500)))
        callback = session.enqueue(total.using(after=parts))
        fan_out = session.enqueue_many(total.using(after=callback), [{}] * 3)
    app.work(concurrency=200)
    assert [app.get(job).result for job in (callback, *fan_out)] == [sum(range(4500))] * 4
    assert leftovers(app) == [0]


def test_child_waits_for_a_parent_that_is_not_due(app, add):
    parents = [app.enqueue(add), app.enqueue(add.using(delay=3600))]
    child = app.enqueue(add.using(after=parents))
    app.work()
    assert (app.get(child).status, app.get(child).parents_left) == ("waiting", 1)


def test_parent_that_finishes_while_the_child_is_uncommitted(app, add):
    parent = app.enqueue(add, 1)
    with app.Session.begin() as session:
        child = session.enqueue(add.using(after=parent), 2)
        session.flush()
        app.work()
        assert app.get(parent).status == "done"
    app.work()
    assert app.get(child).result == 3


def test_parent_that_is_locked_and_finishing_when_the_child_arrives(app, add):
    parent = app.enqueue(add)
    with app.Session.begin() as session:
        (running,) = session.claim(Job)
    with app.jobs.worker():
        with app.Session.begin() as session:
            session.complete(running, result=5)
            child, bystander = app.enqueue(add.using(after=parent)), app.enqueue(add)
            wait_until(lambda: app.get(bystander).status == "done")
            assert app.get(child).status == "waiting"
        wait_until(lambda: app.get(child).status == "done")
    assert app.get(child).result == 5


def test_death_passes_down_and_retry_mends_the_chain(app, add, broken):
    broken.add(1)
    parent = app.enqueue(add, 1)
    child = app.enqueue(add.using(after=parent), 2)
    grandchild = app.enqueue(add.using(after=child), 3)
    app.work()
    assert app.get(child).last_error == f"Its parent, job {parent}, is dead"
    assert app.get(grandchild).last_error == f"Its parent, job {child}, is dead"
    assert app.counts() == {"dead": 3}

    broken.clear()
    with app.Session.begin() as session:
        assert app.jobs.retry(session, where=true()) == 3
    app.work()
    assert app.get(grandchild).result == 6


def test_cancelled_or_unknown_parent_makes_the_child_dead(app, add):
    parent = app.enqueue(add.using(delay=3600))
    children = [app.enqueue(add.using(after=each)) for each in (parent, 999)]
    app.work()
    with app.Session.begin() as session:
        app.jobs.cancel(session, parent)
    app.work()
    assert [app.get(child).last_error for child in children] == [
        f"Its parent, job {parent}, is cancelled",
        "Its parent, job 999, is gone",
    ]
    with app.Session.begin() as session:
        assert app.jobs.discard(session, children) == 2
    app.work()
    assert leftovers(app) == [0]


def test_cancelling_a_whole_chain_leaves_nothing_behind(app, add):
    app.enqueue(add.using(after=app.enqueue(add)))
    with app.Session.begin() as session:
        app.jobs.cancel(session, where=true())
    app.work()
    assert (app.counts(), leftovers(app)) == ({"cancelled": 2}, [0])


def test_serial_job_with_a_parent_holds_its_place(app, add):
    parent = app.enqueue(add.using(queue="slow"))
    first = app.enqueue(add.using(after=parent, serial="k"))
    second = app.enqueue(add.using(serial="k"))
    app.work(queues="default")
    assert app.counts() == {"pending": 1, "waiting": 2}
    app.work()
    assert app.get(first).finished_at <= app.get(second).started_at


def test_rolled_back_parent_is_refused_at_the_call(app, add):
    with app.Session() as session:
        parent = session.enqueue(add)
        session.rollback()
        with pytest.raises(ArgumentError, match="never saved"):
            session.enqueue(add.using(after=parent))
