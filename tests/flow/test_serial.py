"""Jobs with one key run one at a time, in order."""

import random
import time
from collections import defaultdict

from sqla_queue import Context
from tests.support.app import Job
from tests.support.waiting import wait_until


def test_keys_keep_their_order_through_retries_on_several_workers(app):
    runs, running, overlaps = defaultdict(list), set(), []

    @app.jobs.task(backoff=0.001)
    def step(ctx: Context, key: int, number: int):
        if key in running:
            overlaps.append(key)
        running.add(key)
        time.sleep(random.random() / 1000)
        running.discard(key)
        if number % 5 == 0 and ctx.attempt == 1:
            raise ValueError
        runs[key].append(number)

    with app.jobs.worker(), app.jobs.worker():
        for number in range(15):
            with app.Session.begin() as session:
                for key in range(8):
                    session.enqueue(step.using(serial=key), key, number)
        wait_until(lambda: app.counts() == {"done": 120})
    assert overlaps == []
    assert runs == {key: list(range(15)) for key in range(8)}


def test_order_beats_priority_and_holds_across_tasks(app):
    seen = []

    @app.jobs.task
    def first(number: int):
        seen.append(number)

    @app.jobs.task(priority=9, queue="other")
    def second(number: int):
        seen.append(number)

    app.enqueue_many(first.using(serial="k"), [{"number": 1}, {"number": 2}])
    app.enqueue(second.using(serial="k"), 3)
    app.work()
    assert seen == [1, 2, 3]


def test_job_in_backoff_holds_its_key_and_no_other(app):
    @app.jobs.task(backoff=3600)
    def step(fails: bool):
        assert not fails

    jobs = [app.enqueue(step.using(serial=key), n == 0) for n, key in enumerate("aab")]
    app.work()
    assert [app.get(job).status for job in jobs] == ["pending", "waiting", "done"]


def test_dead_and_cancelled_jobs_step_aside_and_a_retried_one_goes_first(app):
    seen, is_broken = [], True

    @app.jobs.task(max_attempts=1)
    def step(number: int):
        seen.append(number)
        assert not (number == 0 and is_broken)

    in_line = step.using(serial="k")
    dead, cancelled, _ = app.enqueue_many(in_line, [{"number": n} for n in range(3)])
    with app.Session.begin() as session:
        app.jobs.cancel(session, cancelled)
    app.work()
    assert seen == [0, 2]

    is_broken = False
    app.enqueue(in_line, 3)
    with app.Session.begin() as session:
        app.jobs.retry(session, dead)
    app.work()
    assert seen == [0, 2, 0, 3]


def test_overlapping_transactions_do_not_wait_and_go_by_commit(app):
    seen = []

    @app.jobs.task
    def step(name: str):
        seen.append(name)

    with app.Session.begin() as slow:
        slow.enqueue(step.using(serial="k"), "began first")
        slow.flush()
        app.enqueue(step.using(serial="k"), "committed first")
        app.work()
    app.work()
    assert seen == ["committed first", "began first"]


def test_claim_api_releases_them_without_a_worker(app):
    @app.jobs.task
    def step(): ...

    ids = app.enqueue_many(step.using(serial="k"), [{}] * 3)
    for expected in ids:
        with app.Session.begin() as session:
            claimed = session.claim(Job, limit=10)
            assert [job.id for job in claimed] == [expected]
            session.complete(claimed)


def test_open_cancel_of_a_waiting_job_stalls_no_other_job(app):
    @app.jobs.task
    def step(): ...

    waiting, plain = app.enqueue(step.using(serial="k")), app.enqueue(step)
    with app.Session() as session:
        app.jobs.cancel(session, waiting)
        with app.jobs.worker():
            wait_until(lambda: app.get(plain).status == "done")
            session.rollback()
            wait_until(lambda: app.get(waiting).status == "done")
