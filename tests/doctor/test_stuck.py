"""Due jobs that don't move are a finding, and jobs that wait for a good reason are none."""

import threading
from contextlib import ExitStack

import pytest
from sqlalchemy import text

from sqla_queue import Context, Limit
from sqla_queue.jobs import presence
from sqla_queue.monitoring.doctor import stuck
from sqla_queue.queries.startable import startable
from sqla_queue.schema import columns_of
from sqla_queue.worker import stuck_jobs
from tests.support.app import Email, Order
from tests.support.maintaining import examine, findings, open_transaction
from tests.support.presence import report_problem
from tests.support.roles import as_plain_role
from tests.support.waiting import wait_until

SOON = {"max_stall": 0.01}


@pytest.fixture(autouse=True)
def looks(monkeypatch):
    """Makes the watch impatient, and lists what each of its calls found."""
    for name, value in {"STUCK_AFTER": 0.1, "LOOK_EVERY": 0.02, "_SPACING": 0}.items():
        monkeypatch.setattr(stuck_jobs, name, value)
    monkeypatch.setattr(stuck, "SECOND_LOOK", 0)
    monkeypatch.setattr(presence, "REPORT_EVERY", 0.05)
    looks, look = [], stuck_jobs.StuckJobWatch.__call__

    def noting(watch, database):
        pause = look(watch, database)
        looks.append(watch.problem)
        return pause

    monkeypatch.setattr(stuck_jobs.StuckJobWatch, "__call__", noting)
    return looks


@pytest.fixture
def quick(app):
    return app.jobs.task(name="quick")(lambda: None)


def problem_of(worker, words):
    return wait_until(lambda: [each for each in worker.health().problems if words in each])


def finding(app, code, queue=None):
    return wait_until(lambda: findings(app, queue, **SOON).get(code))


@pytest.mark.parametrize("table", ["jobs", "emails"])
def test_locked_job_is_stuck_and_its_locker_is_named(app, quick, table):
    app.emails.handler(lambda email: None)
    with app.Session.begin() as session:
        session.enqueue(quick if table == "jobs" else Email())
    queue = getattr(app, table)
    with ExitStack() as lock:
        pid = lock.enter_context(open_transaction(app.engine, f"SELECT FROM {table} FOR UPDATE"))
        with queue.worker() as worker:
            problem_of(worker, f"backend {pid} has its row locked")
            assert f"pg_terminate_backend({pid})" in finding(app, "stuck_job", queue).remedy
            lock.close()
            wait_until(worker.health)


def test_job_that_claims_silently_fail_to_take_is_stuck(app, quick):
    app.sql("CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")
    app.sql("CREATE TRIGGER skip BEFORE UPDATE ON jobs FOR EACH ROW EXECUTE FUNCTION skip()")
    job = app.enqueue(quick)
    with app.jobs.worker() as worker:
        problem_of(worker, f"job {job} (quick) in queue default is due")
        assert finding(app, "stuck_job").severity == "critical"


def test_waiting_job_that_nothing_will_release_is_stuck(app, quick):
    app.sql("INSERT INTO jobs (task, status, parents_left) VALUES ('quick', 'waiting', 2)")
    with app.jobs.worker() as worker:
        problem_of(worker, "nothing has released it")
        assert "job 1 (quick)" in finding(app, "stuck_job").summary


def test_waiting_jobs_are_startable_only_once_their_turn_has_come(app, quick):
    def waiting():
        with app.engine.begin() as connection:
            found = startable(connection, columns_of(app.jobs.model), {})
        return {int(each.job) for each in found if each.status == "waiting"}

    app.sql("INSERT INTO jobs (task, status) SELECT 'old', 'dead' FROM generate_series(1, 300)")
    first, second, _ = (app.enqueue(quick.using(serial="a")) for _ in range(3))
    child = app.enqueue(quick.using(after=first))
    app.enqueue(quick.using(serial="b", delay=3600))
    assert waiting() == {first}
    app.sql("UPDATE jobs SET status = 'pending' WHERE id = :id", id=first)
    assert waiting() == set()
    app.sql("DELETE FROM jobs WHERE id = :id", id=first)
    assert waiting() == {second, child}


@pytest.mark.parametrize("policy", [None, "tenant_id = 7"])
def test_row_level_security_that_hides_jobs_is_named(app, quick, policy):
    app.sql("ALTER TABLE jobs ENABLE ROW LEVEL SECURITY")
    if policy:
        app.sql(f"CREATE POLICY tenant ON jobs USING ({policy})")
    app.enqueue(quick)
    with as_plain_role(app) as plain:
        plain.jobs.task(name="quick")(lambda: None)
        with plain.jobs.worker() as worker:
            problem_of(worker, "row-level security hides the jobs")
            assert "row-level security" in finding(app, "stuck_job").summary
            assert "BYPASSRLS" in finding(plain, "unhealthy_worker").summary
            assert any("Row-level security" in each for each in examine(plain).unseen)
            app.sql("CREATE POLICY workers ON jobs USING (true)")
            wait_until(worker.health)


def test_jobs_that_wait_for_a_good_reason_are_no_problem(app, quick, looks):
    release = threading.Event()
    one_at_a_time = app.jobs.task(name="one", limit=Limit(running=1))(lambda: release.wait())
    hourly = app.jobs.task(name="hourly", limit=Limit(rate=1, per=3600))(lambda: None)
    with app.Session.begin() as session:
        app.jobs.pause(session, "held")
        for task in (quick.using(queue="held"), quick.using(queue="held", serial="a"), hourly):
            session.enqueue_many(task, [{}] * 2)
        parent, _ = session.enqueue_many(one_at_a_time.using(serial="b"), [{}] * 2)
        session.enqueue(one_at_a_time)
        session.enqueue(quick.using(after=parent))
        session.enqueue(quick.using(queue="another worker's"))
    with app.jobs.worker(queues=["default", "held"]):
        try:
            wait_until(lambda: app.counts().keys() >= {"done", "processing"})
            assert_stays_quiet(app, looks)
        finally:
            release.set()


def test_busy_slots_and_a_backlog_that_moves_are_no_problem(app, quick, looks):
    release = threading.Event()
    slow = app.jobs.task(name="slow", priority=9)(lambda: release.wait())

    @app.jobs.task(priority=5)
    def endless(ctx: Context):
        ctx.session.enqueue(endless)

    app.enqueue(slow)
    app.enqueue_many(endless, [{}] * 100)
    app.enqueue(quick)
    with app.jobs.worker(concurrency=1):
        try:
            wait_until(lambda: "processing" in app.counts())
            assert_stays_quiet(app, looks)
        finally:
            release.set()
        assert_stays_quiet(app, looks)
    assert app.sql("SELECT count(*) FROM jobs WHERE task = 'quick'") == [1]


def assert_stays_quiet(app, looks):
    """On a slow machine the impatient watch may speak up for a moment, but no problem lasts."""
    looks.clear()
    wait_until(lambda: looks[-20:] == [None] * 20)
    of_stuck_jobs = {"stuck_job", "unhealthy_worker", "blocked_handlers"}
    wait_until(lambda: not findings(app, **SOON).keys() & of_stuck_jobs)


def test_handlers_that_wait_for_a_lock_are_not_at_work(app, quick):
    @app.jobs.task(priority=9)
    def touch(ctx: Context):
        ctx.session.execute(text("UPDATE orders SET receipts = 1"))

    with app.Session.begin() as session:
        session.add(Order())
    with app.jobs.worker(concurrency=1), open_transaction(app.engine, "LOCK TABLE orders") as pid:
        app.enqueue(touch)
        app.enqueue(quick)
        assert f"lock of backend {pid}" in finding(app, "blocked_handlers").summary


def test_no_worker_is_a_finding_once_a_job_is_late(app, quick):
    app.enqueue(quick.using(serial="a"))
    assert findings(app, max_stall=3600) == {}
    assert finding(app, "no_worker").severity == "critical"
    with app.Session.begin() as session:
        app.jobs.pause(session)
    assert findings(app, **SOON) == {}


def test_schedule_that_no_worker_enqueues_is_a_finding(app):
    app.jobs.task(name="nightly", cron="0 3 * * *")(lambda: None)
    app.work()
    assert findings(app) == {}
    app.sql("""UPDATE jobs_registry SET data = data || '{"checked_at": "2020-01-01T00:00Z"}'""")
    summary = findings(app)["overdue_schedule"].summary
    assert summary == "Schedule nightly is overdue: no live worker knows task nightly"


def test_worker_s_own_problem_is_a_finding(app):
    report_problem(app, "20 handlers wait for a connection from the pool")
    assert "ada is not healthy: 20 handlers" in findings(app)["unhealthy_worker"].summary


def test_lease_that_never_ends(app, quick):
    app.enqueue(quick)
    with app.Session.begin() as session:
        session.claim(app.jobs.model, lease=7200)
    assert findings(app) == {}
    app.sql("UPDATE jobs SET lease_expires_at = '9999-01-01'")
    assert "Job 1 counts as running until 9999" in findings(app)["endless_lease"].summary
