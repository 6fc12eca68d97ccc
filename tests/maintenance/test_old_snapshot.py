"""Behind an old snapshot, the index entries of finished jobs pile up. Claims don't walk them."""

import threading

import pytest
from sqlalchemy import text

from tests.support.maintaining import count, open_transaction
from tests.support.waiting import wait_until


def entries_read(app):
    """In the claim index, once the worker's connections have closed and reported."""
    deleted = "SELECT n_tup_del FROM pg_stat_user_tables WHERE relname = 'jobs'"
    wait_until(lambda: app.sql(deleted) == [count(app, "jobs_history")])
    others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND "
    wait_until(lambda: not app.sql(others + "application_name LIKE 'sqla_queue%'"))
    scans = "SELECT idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname = 'jobs_claim'"
    return app.sql(scans)[0]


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
