"""Behind an old snapshot, the index entries of finished jobs pile up. Workers don't walk them."""

import threading
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from queue import SimpleQueue

import pytest
from sqlalchemy import text

from sqla_queue import Limit
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.jobs import rate_windows
from sqla_queue.jobs.refusals import Refusals
from sqla_queue.schema import columns_of
from sqla_queue.worker import lookback, surveyor
from sqla_queue.worker.reclaimer import Reclaimer
from tests.support.app import Job
from tests.support.maintaining import count, open_transaction
from tests.support.waiting import wait_until

WORN = 40_000


def once_reported(app, statement):
    """Read statistics, once the worker's connections have closed and reported."""
    others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND "
    wait_until(lambda: not app.sql(others + "application_name LIKE 'sqla_queue%'"))
    archived = "SELECT sum(n_tup_ins) FROM pg_stat_user_tables WHERE relname LIKE 'jobs_history%'"
    wait_until(lambda: app.sql(archived) == [count(app, "jobs_history")])
    return app.sql(statement)[0]


def entries_read(app, index="jobs_claim"):
    return once_reported(
        app, f"SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname = '{index}'"
    )


def add_yesterdays(app, task, jobs=WORN):
    app.sql(
        "INSERT INTO jobs (task, run_at) "
        "SELECT :task, now() - interval '1 day' FROM generate_series(1, :jobs)",
        task=task,
        jobs=jobs,
    )


@pytest.fixture
def worn(app):
    """An old snapshot, and the dead entries of many jobs that have finished behind it."""
    with open_transaction(app.engine):
        add_yesterdays(app, "finished")
        app.sql("DELETE FROM jobs")
        yield


def one_by_one(app, jobs, **options):
    """Return a function that enqueues jobs, each once the one before has run."""
    ran = SimpleQueue()
    task = app.jobs.task(name="steady", **options)(lambda: ran.put(None))

    def run():
        for _ in range(jobs):
            app.enqueue(task)
            ran.get(timeout=30)

    return run


@pytest.mark.parametrize("ahead", ["finished jobs", "a locked job too", "an unknown task's jobs"])
def test_steady_load_does_not_walk_what_stands_ahead_in_its_lane(app, ahead):
    run = one_by_one(app, jobs := 100)
    with ExitStack() as stack:
        stack.enter_context(open_transaction(app.engine))
        if ahead == "a locked job too":
            add_yesterdays(app, "steady", 1)
            stack.enter_context(app.engine.connect()).execute(text("SELECT FROM jobs FOR UPDATE"))
        add_yesterdays(app, "unknown")
        if ahead != "an unknown task's jobs":
            app.sql("DELETE FROM jobs WHERE task = 'unknown'")
        with app.jobs.worker():
            run()
    # A survey from the start for each job would read them all at least that often.
    assert entries_read(app) < jobs * WORN / 2


def test_limit_does_not_count_the_jobs_that_have_ended(app):
    run = one_by_one(app, jobs := 100, limit=Limit(running=2))
    with open_transaction(app.engine):
        app.sql(
            "INSERT INTO jobs (task, status, lane_label, started_at, lease_expires_at, claim_token)"
            " SELECT 'steady', 'processing', 'tl', long_ago, long_ago, 1 "
            "FROM generate_series(1, :jobs), date_trunc('year', now() - interval '1 day') long_ago",
            jobs=WORN,
        )
        app.sql("DELETE FROM jobs")
        with app.jobs.worker():
            run()
    assert entries_read(app, "jobs_running") < jobs * WORN / 2


def test_rate_limit_does_not_walk_the_earlier_versions_of_its_window(app):
    task = app.jobs.task(name="quick", limit=Limit(rate=10**6, per=3600))(lambda: None)
    app.enqueue_many(task, [{}] * 650)
    with open_transaction(app.engine), app.engine.connect() as connection:
        app.work(concurrency=1)
        read = "SELECT pg_stat_get_xact_blocks_fetched('jobs_registry'::regclass)"
        before = connection.scalar(text(read))
        (window,) = rate_windows.read(connection, columns_of(Job), {"quick": (650, 3600)}).values()
        pages = app.sql("SELECT pg_relation_size('jobs_registry') / 8192")[0]
        assert window.room == 0
        assert connection.scalar(text(read)) - before < 0.6 * pages


def test_search_for_expired_leases_does_not_walk_those_of_finished_jobs(app, monkeypatch):
    monkeypatch.setattr(lookback, "_ROUTINE_SPACING", 1e9)
    expired = (
        "INSERT INTO jobs (task, status, lease_expires_at, claim_token) "
        "SELECT 'any', 'processing', now() - CAST(:ago AS interval), 1 "
        "FROM generate_series(1, :jobs)"
    )
    c, database = columns_of(Job), ServiceConnection(app.engine, "test")
    reclaim = Reclaimer(c, 30, Refusals(c, "reclaim"), lambda: None)
    with open_transaction(app.engine), closing(database):
        app.sql(expired, ago="1 day", jobs=WORN)
        app.sql("DELETE FROM jobs")
        for _ in range(checks := 60):
            reclaim(database)
        app.sql(expired, ago="0", jobs=1)
        wait_until(lambda: reclaim(database) and app.counts() == {"pending": 1})
    assert entries_read(app, "jobs_leases") < checks * WORN / 2


def test_end_of_a_long_transaction_sends_the_survey_back_for_its_job(app, worn, monkeypatch):
    monkeypatch.setattr(lookback, "_ROUTINE_SPACING", 1e9)
    run, ran = one_by_one(app, 30), threading.Event()
    task = app.jobs.task(name="late")(lambda: ran.set())
    with app.jobs.worker(), app.Session() as late:
        run()
        late.enqueue(task)
        late.flush()
        run()
        late.commit()
        wait_until(ran.is_set)


def test_sweeper_finds_a_job_that_is_due_far_behind_the_surveys(app, worn, monkeypatch):
    monkeypatch.setattr(surveyor, "_LONGEST_INLINE", 0)
    run, ran = one_by_one(app, 10), threading.Event()
    task = app.jobs.task(name="overdue")(lambda: ran.set())
    sweepers = (
        "SELECT 1 FROM pg_stat_activity "
        "WHERE datname = current_database() AND application_name = 'sqla_queue sweeper'"
    )
    with app.jobs.worker():
        wait_until(lambda: run() or app.sql(sweepers))
        app.enqueue(task.using(run_at=datetime(2020, 1, 1, tzinfo=UTC)))
        wait_until(ran.is_set)


def test_burst_does_not_end_before_a_job_that_is_due_behind_its_surveys(app, worn, monkeypatch):
    monkeypatch.setattr(lookback, "_ROUTINE_SPACING", 1e9)

    @app.jobs.task
    def chain(ctx, left: int) -> None:
        if left:
            overdue = {"run_at": datetime(2020, 1, 1, tzinfo=UTC)} if left == 1 else {}
            ctx.session.enqueue(chain.using(**overdue), left - 1)

    app.enqueue(chain, 30)
    app.work()
    assert app.counts() == {"done": 31}


def test_claims_do_not_walk_the_jobs_that_finished_before_them(app):
    jobs, slots = 8_000, 5
    app.enqueue_many(app.jobs.task(name="quick")(lambda: None), [{}] * jobs)
    with open_transaction(app.engine):
        app.work(concurrency=slots)
    from_the_top = (jobs / slots) * (jobs / 2)
    assert count(app, "jobs_history") == jobs
    assert entries_read(app) < from_the_top / 5


@pytest.mark.parametrize("kind", ["late commit", "retry", "higher priority"])
def test_job_behind_the_claims_position_overtakes_the_backlog(app, kind):
    ran, failures = threading.Event(), [RuntimeError()] * (kind == "retry")
    filler = app.jobs.task(name="filler")(lambda: None)

    @app.jobs.task(backoff=0, priority=int(kind != "late commit"))
    def special() -> None:
        if failures:
            raise failures.pop()
        ran.set()

    with open_transaction(app.engine), app.engine.connect() as late:
        if kind == "late commit":
            late.execute(text("INSERT INTO jobs (task) VALUES ('special')"))
        app.enqueue_many(filler, [{}] * 20_000)
        with app.jobs.worker(concurrency=2):
            wait_until(lambda: count(app, "jobs_history") > 300)
            late.commit() if kind == "late commit" else app.enqueue(special)
            wait_until(ran.is_set)
            assert count(app, "jobs") > 5_000
