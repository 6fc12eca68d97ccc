"""Services that each declare a model for one table. `app` is the one with the default period."""

from datetime import timedelta

import pytest
from sqlalchemy import text

from tests.support.maintaining import count, finished, maintain, old_partition, queue_keeping
from tests.support.roles import as_plain_role


def a_task(queue):
    return queue.task(name="quick")(lambda: None)


def enqueue(app, queue):
    app.enqueue(a_task(queue))


def publish(app, queue):
    with app.Session.begin() as session:
        session.publish(queue.topic("news", dict), {})


def claim(app, queue):
    with app.Session.begin() as session:
        session.claim(queue.model)


FIRST_USES = {
    "create_all": lambda app, queue: queue.table.metadata.create_all(app.engine),
    "worker": lambda _, queue: a_task(queue) and queue.worker(burst=True).run(),
    "maintain": lambda _, queue: maintain(queue),
    "enqueue": enqueue,
    "enqueue_many": lambda app, queue: app.enqueue_many(a_task(queue), [{}]),
    "publish": publish,
    "claim": claim,
}


def old_jobs(app):
    return count(app, "jobs_history WHERE task = 'old'")


@pytest.mark.parametrize("use", FIRST_USES)
def test_default_keeps_what_another_service_chose_whatever_that_service_does(app, use):
    maintain(app.jobs)
    FIRST_USES[use](app, queue_keeping(app.engine, timedelta(days=20), creates=False))
    for days in (15, 40):
        old_partition(app, days_ago=days)
        finished(app, days_ago=days + 2)
    maintain(app.jobs)
    assert old_jobs(app) == 2


@pytest.mark.parametrize("period", [False, 60])
def test_shorter_choice_does_not_drop_what_a_longer_one_keeps(app, period):
    queue_keeping(app.engine, True)
    old_partition(app, days_ago=400)
    maintain(queue_keeping(app.engine, period))
    assert old_jobs(app) == 1


def test_choice_is_recorded_again_after_a_rollback(app):
    task = a_task(queue_keeping(app.engine, True, creates=False))
    with app.Session() as session:
        for _ in range(2):
            session.enqueue(task)
            session.flush()
    app.enqueue(task)
    old_partition(app, days_ago=20)
    maintain(app.jobs)
    assert old_jobs(app) == 1


def test_first_enqueues_do_not_wait_for_each_other_and_later_ones_add_no_entry(app):
    task = a_task(queue_keeping(app.engine, True, creates=False))
    with app.Session.begin() as first, app.Session.begin() as second:
        for session in (first, second):
            session.execute(text("SET LOCAL lock_timeout = '1s'"))
            session.enqueue(task)
            session.flush()
    enqueue(app, queue_keeping(app.engine, True))
    assert count(app, "jobs_registry") == 2


async def test_async_service_that_only_enqueues_records_its_choice(app, async_app):
    task = a_task(queue_keeping(async_app.engine, 3_000_000, creates=False))
    async with async_app.Session.begin() as session:
        session.enqueue(task)
    assert app.sql("SELECT data -> 'seconds' FROM jobs_registry") == [3_000_000]


def test_role_without_rights_on_the_registry_still_enqueues(app, caplog):
    with as_plain_role(app) as plain:
        app.sql(f"REVOKE ALL ON jobs_registry FROM {plain.url.username}")
        enqueue(plain, queue_keeping(plain.engine, True, creates=False))
    assert count(app, "jobs") == 1
    assert "Grant it SELECT and INSERT on jobs_registry" in caplog.text


def test_default_keeps_the_long_history_of_a_version_that_recorded_nothing(app):
    maintain(queue_keeping(app.engine, True))
    app.sql("DELETE FROM jobs_registry")
    finished(app, days_ago=400)
    maintain(app.jobs)
    assert old_jobs(app) == 1
    maintain(queue_keeping(app.engine, timedelta(days=90)))
    assert old_jobs(app) == 0


@pytest.mark.parametrize("period", [False, 60])
def test_shorter_choice_leaves_the_default_alone_until_its_service_is_long_gone(app, period):
    a_task(app.jobs)
    app.work()
    old_partition(app, days_ago=3)
    brief = queue_keeping(app.engine, period)
    maintain(brief)
    assert old_jobs(app) == 1
    app.sql("UPDATE jobs_registry SET updated_at = now() - interval '9 days'")
    maintain(brief)
    assert old_jobs(app) == 0
