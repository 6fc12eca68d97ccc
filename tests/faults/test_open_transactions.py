"""Whatever an application's open transaction holds, only the jobs that it touched wait for it."""

import threading

import pytest
from sqlalchemy import text

from sqla_queue import Limit
from sqla_queue.db import catalog
from sqla_queue.worker import held_jobs
from tests.support.app import Job
from tests.support.maintaining import count, maintain, old_partition, open_transaction, partitions
from tests.support.waiting import wait_until

LEFT_IN_REGISTRY = """
INSERT INTO jobs_registry VALUES
    ('worker', 'crashed', '{"lease": 1}', now() - interval '10 minutes'),
    ('schedule', 'contested', jsonb_build_object(
        'cron', '* * * * * *', 'timezone', 'UTC', 'checked_at', now() - interval '5 s'), now())"""
WAITING_FOR_LOCKS = """
SELECT mode FROM pg_locks JOIN pg_database d ON d.oid = database
WHERE NOT granted AND datname = current_database()"""


class Shop:
    """Jobs in every state for a transaction to touch, and others of every kind."""

    def __init__(self, app):
        self.app, self.seen = app, set()

        def note(name: str = "") -> None:
            self.seen.add(name)

        self.note = app.jobs.task(name="note")(note)
        self.limited = app.jobs.task(name="limited", limit=Limit(running=1, rate=1000))(note)
        self.topic = app.jobs.topic("paid", int)
        for group in ("kept", "removed"):
            self.topic.subscriber(group=group)(lambda event: self.seen.add("event"))
        app.work()
        self.contested = app.jobs.task(name="contested", cron="* * * * * *", unique=True)(note)
        app.jobs.task(name="tick", cron="* * * * * *")(lambda: self.seen.add("tick"))
        self.parent = app.enqueue(self.note.using(delay=3600), "touched")
        for how in ({}, {"serial": "touched"}, {"after": self.parent}, {"unique": "touched"}):
            app.enqueue(self.note.using(**how), "touched")
        app.enqueue(self.limited, "touched")
        # This one has yet to be moved to its limit's lane, and stands first in that of plain jobs.
        app.sql("INSERT INTO jobs (task, run_at) VALUES ('limited', '2020-1-1')")
        self.abandon("touched")
        self.dead = app.enqueue(self.note, "touched")
        app.sql("UPDATE jobs SET status = 'dead', finished_at = now() WHERE id = :id", id=self.dead)
        app.sql(LEFT_IN_REGISTRY)

    def abandon(self, name):
        job = self.app.enqueue(self.note, name)
        self.app.sql(
            "UPDATE jobs SET status = 'processing', attempts = 1, claim_token = id, "
            "claimed_by = 'crashed', lease_expires_at = now() WHERE id = :id",
            id=job,
        )
        return job

    def enqueue_others(self):
        app = self.app
        first = app.enqueue(self.note.using(serial="other"), "serial")
        app.enqueue(self.note.using(after=first), "child")
        app.enqueue(self.note, "plain")
        app.enqueue(self.limited, "limited")
        self.abandon("reclaimed")
        with app.Session.begin() as session:
            session.publish(self.topic, 1)
        return {"serial", "child", "plain", "limited", "reclaimed", "event"}


def enqueue(shop, session):
    for how in ({"unique": "touched"}, {"serial": "other"}, {"after": shop.parent}):
        session.enqueue(shop.note.using(**how), "touched")
    session.enqueue(shop.contested)
    session.publish(shop.topic, 1)
    session.flush()


def operate(shop, session):
    jobs = shop.app.jobs
    jobs.retry(session, shop.dead)
    jobs.pause(session)
    jobs.remove_group(session, "paid", "removed")
    jobs.cancel(session, where=Job.id > 0)


def claim(shop, session):
    shop.app.jobs.discard(session, shop.dead)
    assert session.claim(Job, limit=100)


def plain_sql(_, session):
    session.execute(text("SELECT FROM jobs FOR UPDATE"))
    session.execute(text("UPDATE jobs SET priority = 1"))
    session.execute(text("SELECT FROM jobs_history, jobs_registry FOR SHARE OF jobs_registry"))


@pytest.mark.parametrize("hold", [enqueue, operate, claim, plain_sql])
def test_workers_start_and_run_all_other_jobs(app, hold):
    shop = Shop(app)
    with app.Session() as session:
        hold(shop, session)
        others = shop.enqueue_others()
        with app.jobs.worker(lease=1) as worker:
            wait_until(lambda: shop.seen >= others | {"tick"}, 30)
            assert worker.health()
        burst = app.jobs.worker(burst=True)
        running = threading.Thread(target=burst.run)
        running.start()
        try:
            wait_until(lambda: not running.is_alive(), 30)
        finally:
            burst.stop(now=True)


def test_reader_of_history_is_not_queued_behind_for_partitions(app, monkeypatch):
    """Every completion would wait behind a request for history's lock."""
    expired = old_partition(app, days_ago=30)
    asked = []
    monkeypatch.setattr(catalog, "LOCK_TIMEOUT", 0.2)
    with open_transaction(app.engine, "SELECT FROM jobs_history"):
        maintaining = threading.Thread(target=maintain, args=[app.jobs])
        maintaining.start()
        wait_until(lambda: asked.extend(app.sql(WAITING_FOR_LOCKS)) or not maintaining.is_alive())
        assert asked == []
        assert expired in partitions(app)
    maintain(app.jobs)
    assert expired not in partitions(app)


def test_worker_waits_for_only_the_first_of_many_locked_running_jobs(app, monkeypatch):
    timeouts, may_end, ended = set(), threading.Semaphore(0), []
    is_about_locks = held_jobs.is_about_locks
    monkeypatch.setattr(held_jobs, "is_about_locks", lambda e: timeouts.add(e) or is_about_locks(e))
    monkeypatch.setattr(held_jobs, "_WARY_FOR", 3600)
    slow = app.jobs.task(name="slow")(lambda: ended.append(may_end.acquire(timeout=60)))
    quick = app.jobs.task(name="quick")(lambda: None)
    app.enqueue_many(slow, [{}] * 3)
    with app.jobs.worker(concurrency=5), app.Session() as session:
        wait_until(lambda: app.counts() == {"processing": 3})
        app.jobs.cancel(session, where=Job.task == "slow")
        for done in (1, 2, 3):
            may_end.release()
            wait_until(lambda n=done: len(ended) == n and timeouts)
            app.enqueue(quick)
            wait_until(lambda n=done: count(app, "jobs_history") == n)
        session.commit()
        wait_until(lambda: app.counts() == {"done": 3, "cancelled": 3})
    assert len(timeouts) == 1
