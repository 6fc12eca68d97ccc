"""Moving jobs that wait to another time, priority or named queue."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from sqlalchemy import true

from sqla_queue import ArgumentError
from sqla_queue.jobs.notify import channel
from sqla_queue.testing import drain
from sqla_queue.testing.postgres.scratch import connect
from tests.support.app import Email, Job
from tests.support.waiting import lock_waits, wait_until

LATER = datetime(2100, 1, 1, tzinfo=UTC)


@pytest.fixture
def task(app):
    return app.jobs.task(name="task")(lambda: None)


def reschedule(app, jobs=None, **options):
    with app.Session.begin() as session:
        return app.jobs.reschedule(session, jobs, **options)


def test_only_jobs_that_wait_are_moved_and_only_in_what_is_named(app, task):
    running, dead, backing_off = (app.enqueue(task.using(max_attempts=n)) for n in (1, 1, 2))
    with app.Session.begin() as session:
        session.fail(session.claim(Job, limit=3)[1:], "no", backoff=3600)
    child = app.enqueue(task.using(after=running, priority=4))
    assert reschedule(app, where=true(), run_at=LATER, queue="b") == 2
    assert reschedule(app, [backing_off, dead], priority=7) == 1
    jobs = map(app.get, (running, dead, backing_off, child))
    assert [(job.status, job.run_at == LATER, job.queue, job.priority) for job in jobs] == [
        ("processing", False, "default", 0),
        ("dead", False, "default", 0),
        ("pending", True, "b", 7),
        ("waiting", True, "b", 4),
    ]


def test_run_now_keeps_the_place_of_a_job_that_is_due(app, task):
    later, first, second = (app.enqueue(task.using(delay=delay)) for delay in (3600, 0, 0))
    with app.Session() as session:
        assert app.jobs.reschedule(session, [later, first], delay=0, priority=0) == 2
        assert [job.id for job in drain(session, app.jobs)] == [first, second, later]
    assert app.get(later).run_at > app.get(second).run_at  # all of it was rolled back


def test_workers_are_woken_and_find_the_job_in_its_new_lane(app, task):
    old, later = app.enqueue(task), app.enqueue(task.using(run_at=LATER))
    with app.jobs.worker(queues=["b"]), connect(app.url) as listener:
        seen = app.enqueue(task.using(queue="b"))
        wait_until(lambda: app.get(seen).status == "done")
        listener.execute(f"LISTEN {channel(app.jobs._columns)}")
        reschedule(app, [old, later], delay=0, queue="b")
        assert list(listener.notifies(timeout=60, stop_after=1))
        wait_until(lambda: app.counts() == {"done": 3})


def test_job_that_is_being_claimed_is_left_alone(app, task):
    job = app.enqueue(task)
    with app.Session() as claimer, ThreadPoolExecutor() as pool:
        claimer.claim(Job)
        moved = pool.submit(reschedule, app, job, run_at=LATER)
        wait_until(lambda: lock_waits(app))
        claimer.commit()
        assert moved.result() == 0


def test_rows(app):
    app.emails.handler(lambda email: None)
    with app.Session() as session:
        session.add(Email(id=2))
        session.enqueue(email := Email(id=1), run_at=LATER)
        assert app.emails.reschedule(session, where=Email.region == "eu", delay=60, priority=2) == 1
        assert drain(session, app.emails) == []
        assert [job.priority for job in drain(session, app.emails, advance=60)] == [2]
        with pytest.raises(ArgumentError, match="no named queues"):
            app.emails.reschedule(session, email, queue="b")


async def test_async_session(app, async_app):
    task = async_app.jobs.task(name="task")(lambda: None)
    async with async_app.Session.begin() as session:
        job = session.enqueue(task)
        assert await async_app.jobs.reschedule(session, job, run_at=LATER, priority=1) == 1
    assert app.get(job.id).run_at == LATER


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to change"),
        ({"delay": 1, "run_at": LATER}, "not both"),
        ({"run_at": datetime(2100, 1, 1)}, "time zone"),
        ({"countdown": 1}, "Use delay="),
        ({"priority": 10**6}, "priority must be"),
        ({"queue": ""}, "queue must be"),
    ],
)
def test_bad_options_are_refused(app, options, message):
    with pytest.raises(ArgumentError, match=message):
        reschedule(app, 1, **options)
