"""Caps on running jobs and on rate, across workers."""

import threading
import time
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sqla_queue import ArgumentError, DefinitionError, JobQueue, Limit
from sqla_queue.jobs import rate_windows
from sqla_queue.jobs.rate_windows import RateWindow
from sqla_queue.schema import columns_of
from sqla_queue.worker import limits
from tests.support.app import Job, Order
from tests.support.waiting import wait_until


class Gauge:
    def __init__(self):
        self.now, self.peak, self._lock = Counter(), Counter(), threading.Lock()

    def hold(self, key):
        with self._lock:
            self.now[key] += 1
            self.peak[key] = max(self.peak[key], self.now[key])
        time.sleep(0.01)
        with self._lock:
            self.now[key] -= 1


def test_running_limit_holds_across_workers(app):
    gauge = Gauge()

    @app.jobs.task(limit=Limit(running=3))
    def call():
        gauge.hold(None)

    for options in ({}, {"priority": 1}, {"queue": "other"}):
        app.enqueue_many(call.using(**options), [{}] * 30)
    with app.jobs.worker(), app.jobs.worker(), app.jobs.worker():
        wait_until(lambda: app.counts() == {"done": 90})
    assert gauge.peak == {None: 3}


def test_limit_by_column_also_binds_jobs_from_plain_sql_and_delayed_ones(app):
    gauge = Gauge()

    @app.jobs.task(limit=Limit(running=2, by=Job.tenant_id))
    def call(tenant: int | None):
        gauge.hold(tenant)

    for tenant in (1, 2, None):
        own = call.using(columns={"tenant_id": tenant})
        app.enqueue_many(own, [{"tenant": tenant}] * 8)
        app.enqueue_many(own.using(delay=0.001), [{"tenant": tenant}] * 8)
    app.sql(
        "INSERT INTO jobs (task, tenant_id, payload) "
        """SELECT 'call', 1, '{"tenant": 1}' FROM generate_series(1, 8)"""
    )
    app.work(concurrency=20)
    assert gauge.peak == {1: 2, 2: 2, None: 2}
    assert app.sql("SELECT count(DISTINCT tenant_id) FROM jobs_history") == [2]
    assert app.counts() == {"done": 56}


def test_jobs_over_their_limit_take_no_slots_from_others(app):
    may_finish = threading.Event()

    @app.jobs.task(limit=Limit(running=1), priority=5)
    def narrow():
        may_finish.wait()

    @app.jobs.task
    def free(): ...

    app.enqueue_many(narrow, [{}] * 20)
    app.enqueue_many(free, [{}] * 20)
    with app.jobs.worker(concurrency=2, burst=True):
        wait_until(lambda: app.counts() == {"processing": 1, "pending": 19, "done": 20})
        may_finish.set()
    assert app.counts() == {"done": 40}


def test_rate_holds_in_every_window_across_workers(app):
    @app.jobs.task(limit=Limit(rate=5, per=0.2, by=Job.tenant_id))
    def call(): ...

    for tenant in (1, 2):
        app.enqueue_many(call.using(columns={"tenant_id": tenant}), [{}] * 22)
    with app.jobs.worker(concurrency=3), app.jobs.worker(concurrency=3):
        wait_until(lambda: app.counts() == {"done": 44})
    for tenant in (1, 2):
        starts = app.sql(
            "SELECT started_at FROM jobs_history WHERE tenant_id = :t ORDER BY 1", t=tenant
        )
        gaps = [(b - a).total_seconds() for a, b in zip(starts, starts[5:], strict=False)]
        assert min(gaps) >= 0.2


def test_rate_outlives_the_worker(app):
    @app.jobs.task(limit=Limit(rate=2, per=3600))
    def call(): ...

    @app.jobs.task(priority=-1)
    def marker(): ...

    app.enqueue_many(call, [{}] * 5)
    for _ in range(2):
        last = app.enqueue(marker)
        with app.jobs.worker(concurrency=1):
            wait_until(lambda last=last: app.get(last).status == "done")
    assert app.counts() == {"done": 4, "pending": 3}


def test_limit_added_after_the_jobs_were_enqueued(app):
    gauge, newer = Gauge(), JobQueue(Job, app.engine)

    def call():
        gauge.hold(None)

    app.enqueue_many(app.jobs.task(call), [{}] * 10)
    newer.task(limit=Limit(running=1))(call)
    newer.worker(burst=True).run()
    assert (gauge.peak, app.counts()) == ({None: 1}, {"done": 10})


@pytest.mark.parametrize("before", [None, Limit(running=3), Limit(running=3, by=Job.queue)])
def test_workers_that_disagree_on_a_limit_do_not_move_its_jobs_back_and_forth(app, before):
    jobs, may_finish, started = 300, threading.Event(), []

    def version(limit):
        def call(ctx) -> None:
            started.append((limit is after, ctx.columns["tenant_id"]))
            may_finish.wait()

        queue = JobQueue(Job, app.engine)
        queue.task(name="other", limit=Limit(running=1))(lambda: None)
        return queue, queue.task(name="call", limit=limit)(call)

    after = Limit(running=1, by=Job.tenant_id)
    (old, task), (new, _) = version(before), version(after)
    with app.Session.begin() as session:
        app.jobs.pause(session)
        for tenant in (1, 2):
            session.enqueue_many(task.using(columns={"tenant_id": tenant}), [{}] * (jobs // 2))
    with old.worker(concurrency=5), new.worker(concurrency=5):
        with app.Session.begin() as session:
            app.jobs.resume(session)
        wait_until(lambda: len(started) >= 2)
        may_finish.set()
        wait_until(lambda: app.counts() == {"done": jobs})
    statistics = "SELECT {} FROM pg_stat_user_tables WHERE relname = 'jobs'"
    wait_until(lambda: app.sql(statistics.format("n_tup_del")) == [jobs])
    # One update claims a job, and one may move it out of the shared lane.
    assert app.sql(statistics.format("n_tup_upd"))[0] <= 2.1 * jobs


def test_limit_holds_for_jobs_that_stay_in_the_lane_of_an_older_version(app):
    older = JobQueue(Job, app.engine)
    task = older.batch_task(name="call", size=5)(lambda items: None)
    gauge = Gauge()
    app.jobs.task(name="call", limit=Limit(running=1, by=Job.tenant_id))(
        lambda item: gauge.hold(None)
    )
    with older.worker(queues="elsewhere"):
        with app.Session.begin() as session:
            for item in range(12):
                session.enqueue(task.using(columns={"tenant_id": 1}), item)
        app.work(concurrency=8)
    assert (gauge.peak, app.counts()) == ({None: 1}, {"done": 12})


def test_rate_holds_while_its_window_moves_between_entries(app, monkeypatch):
    monkeypatch.setattr(rate_windows, "_MOVES_EVERY", 2)
    task = app.jobs.task(name="slow", limit=Limit(rate=11, per=3600))(lambda: None)
    app.enqueue_many(task, [{}] * 20)
    windows = "SELECT count(*) FROM jobs_registry WHERE kind = 'rate'"
    with app.jobs.worker(concurrency=1):
        wait_until(lambda: app.counts().get("done", 0) >= 11)
        with app.engine.begin() as connection:
            rate_windows.forget_expired(connection, columns_of(Job))
    with app.engine.connect() as connection:
        window = rate_windows.read(connection, columns_of(Job), {"slow": (20, 3600)})["slow"]
    assert (app.counts()["done"], window.room, app.sql(windows)) == (11, 9, [2])
    app.sql("""UPDATE jobs_registry SET data = data || '{"expires": 0}' WHERE data ? 'expires'""")
    for _ in range(2):
        with app.engine.begin() as connection:
            rate_windows.forget_expired(connection, columns_of(Job))
    assert app.sql(windows) == [0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 3), st.integers(1, 9)), max_size=200))
def test_window_never_lets_more_than_the_rate_through(requests):
    now, log, granted = 0.0, [], []
    for wait, wanted in requests:
        now += wait
        window = RateWindow("task", 7, 10.0, now, "task", log, 0)
        if count := min(wanted, window.room):
            window.record(count, now)
        log = window.starts
        granted += [now] * count
        assert sum(start > now - 10 for start in granted) <= 7


def test_bad_limits_are_refused_at_definition(app):
    with pytest.raises(ArgumentError, match="running=, rate="):
        Limit(per=1)
    with pytest.raises(ArgumentError, match="running must be"):
        Limit(running=0)
    with pytest.raises(DefinitionError, match="column of the job model"):
        app.jobs.task(name="x", limit=Limit(running=1, by=Order.id))(lambda: None)


def test_completions_go_with_the_claim_under_a_loose_limit(app):
    task = app.jobs.task(name="call", limit=Limit(running=1000))(lambda: None)
    app.enqueue_many(task, [{}] * 40)
    app.work(concurrency=4)
    joint = "SELECT count(*) FROM jobs_history a, jobs_history b WHERE a.started_at = b.finished_at"
    assert app.sql(joint) != [0]


def test_jobs_that_have_ended_never_fill_a_limit(app, monkeypatch):
    monkeypatch.setattr(limits, "_REST_WHEN_FULL", 3600)
    task = app.jobs.task(name="call", limit=Limit(running=1, by=Job.tenant_id))(lambda: None)
    for tenant in (1, 2, 3):
        app.enqueue_many(task.using(columns={"tenant_id": tenant}), [{}] * 5 * tenant)
    with app.jobs.worker(concurrency=2):
        wait_until(lambda: app.counts() == {"done": 30})
