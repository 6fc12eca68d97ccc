"""Tenants that come, go and break while a worker serves the others."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from sqlalchemy import Engine, event

from sqla_queue import Context
from sqla_queue.worker import coordinator
from sqla_queue.worker.tenants import chores, roster, rota, scout
from tests.support.app import Effect
from tests.support.tenants import Tenants
from tests.support.waiting import PATIENCE, wait_until


@pytest.fixture
def tenants(url, monkeypatch):
    monkeypatch.setattr(roster, "_ASK_EVERY", 0.2)
    monkeypatch.setattr(scout, "_POLL_EVERY", 0.2)
    tenants = Tenants(url, "acme", "bolt")

    @tenants.jobs.task
    def note(ctx: Context, number: int = 1):
        ctx.session.add(Effect(number=number))

    tenants.note = note
    yield tenants
    tenants.engine.dispose()


@pytest.fixture
def resting(monkeypatch):
    """Periodic calls rest as they would among thousands of tenants."""
    monkeypatch.setattr(chores, "random", SimpleNamespace(random=lambda: 1000))


def runs_a_job(tenants, schema):
    before = len(tenants.effects(schema))
    tenants.enqueue(schema, tenants.note)
    return wait_until(lambda: len(tenants.effects(schema)) > before)


def test_missing_and_outdated_schemas_are_reported_skipped_and_taken_back(tenants, caplog):
    tenants.names.append("later")
    tenants.enqueue("bolt", tenants.note)
    tenants.sql("ALTER TABLE bolt.jobs RENAME watched TO forgotten")
    with tenants.jobs.worker() as worker:
        assert runs_a_job(tenants, "acme")
        health = worker.health()
        assert health
        assert "lacks watched" in health.skipped["bolt"]
        assert "does not exist" in health.skipped["later"]
        tenants.sql("ALTER TABLE bolt.jobs RENAME forgotten TO watched")
        tenants.create("later")
        assert runs_a_job(tenants, "later")
        wait_until(lambda: tenants.effects("bolt") and not worker.health().skipped)
        tenants.drop("later")
        tenants.names[:] = ["later"]
        wait_until(lambda: "skips all its schemas" in "".join(worker.health().problems))
    assert caplog.text.count("Skipping the jobs in schema 'bolt'") == 1


def test_a_tenant_that_leaves_finishes_its_jobs_and_gets_no_more(tenants):
    started, may_end = threading.Event(), threading.Event()
    slow = tenants.jobs.task(name="slow")(lambda: started.set() or may_end.wait(PATIENCE))
    with tenants.jobs.worker():
        tenants.enqueue("bolt", slow)
        assert started.wait(PATIENCE)
        tenants.names.remove("bolt")
        tenants.add("cove")
        assert runs_a_job(tenants, "cove")
        tenants.enqueue("bolt", tenants.note)
        may_end.set()
        wait_until(lambda: not tenants.call("bolt", tenants.jobs.workers))
        assert tenants.counts("bolt") == {"done": 1, "pending": 1}
        tenants.names.append("bolt")
        wait_until(lambda: tenants.effects("bolt"))


def test_a_list_that_fails_leaves_the_last_one_in_force(tenants, caplog):
    with tenants.jobs.worker() as worker:
        tenants.names = None
        wait_until(lambda: "Could not list the schemas" in caplog.text)
        assert runs_a_job(tenants, "acme")
        assert worker.health()


def test_a_locked_or_dropped_schema_stops_no_other(tenants):
    tenants.add("cove")
    started, may_end = [], threading.Event()

    @tenants.jobs.task
    def slow(ctx: Context):
        started.append(ctx.schema)
        may_end.wait(PATIENCE)

    with tenants.jobs.worker(grace=3600) as worker:
        for name in ("acme", "cove"):
            tenants.enqueue(name, slow)
        wait_until(lambda: len(started) == 2)
        with tenants.engine.begin() as migration:
            migration.exec_driver_sql("LOCK acme.jobs")
            tenants.drop("cove")
            may_end.set()
            wait_until(lambda: worker.health().skipped.keys() == {"acme", "cove"})
            assert runs_a_job(tenants, "bolt")
        wait_until(lambda: tenants.counts("acme") == {"done": 1})
    assert sorted(started) == ["acme", "cove"]


def test_the_scout_finds_what_no_wake_up_tells_of(tenants, resting):
    insert = "INSERT INTO bolt.jobs (task, payload, {}) VALUES ('note', '{{\"number\": {}}}', {})"
    with tenants.jobs.worker():
        assert runs_a_job(tenants, "acme")
        tenants.sql(insert.format("run_at", 1, "now() + interval '1 second'"))
        wait_until(lambda: tenants.effects("bolt") == [1])
        tenants.sql(insert.format("serial_key", 2, "'unadopted'"))
        wait_until(lambda: tenants.effects("bolt") == [1, 2])
        with tenants.session("bolt") as session, session.begin():
            session.enqueue(tenants.note, 3)
            session.claim(tenants.jobs.model, lease=0.1)
            session.enqueue(tenants.note.using(delay=3600, expires=0.1))
        wait_until(lambda: tenants.counts("bolt") == {"done": 3, "cancelled": 1})
        tenants.call("bolt", tenants.jobs.schedule, "often", tenants.note, every=1)
        wait_until(lambda: len(tenants.effects("bolt")) > 4)
    assert tenants.effects("acme") == [1]


def test_cron_topics_dead_hooks_and_maintenance_reach_every_tenant(tenants):
    jobs, heard = tenants.jobs, set()
    paid = jobs.topic("paid", int)

    @jobs.task(cron="0 0 1 1 *", max_attempts=1)
    def yearly(ctx: Context):
        ctx.session.publish(paid, 1)

    @paid.subscriber(group="mail", max_attempts=1)
    def mail(event: int):
        raise ValueError

    @jobs.on_dead
    def mourn(ctx: Context, job):
        heard.add(ctx.schema)

    jobs.worker(burst=True).run()
    long_ago = 'data || \'{"checked_at": "2001-01-01T00:00:00+00:00"}\''
    for name in tenants.names:
        tenants.sql(f"UPDATE {name}.jobs_registry SET data = {long_ago} WHERE kind = 'schedule'")
    with jobs.worker():
        wait_until(lambda: heard == {"acme", "bolt"})
        partitioned = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ '_history_2'"
        wait_until(lambda: len(tenants.sql(partitioned)) == 2)


def test_a_crowd_shares_connections_and_idle_tenants_are_only_scouted(
    tenants, resting, monkeypatch
):
    monkeypatch.setattr(rota, "_LONG_LINE", 2)
    monkeypatch.setattr(scout, "GROUP_SIZE", 3)
    monkeypatch.setattr(coordinator, "_REPORT_REST", 100)
    for number in range(6):
        tenants.add(f"tenant_{number}")
    plain = tenants.jobs.task(name="plain")(lambda: None)
    for name in tenants.names:
        tenants.enqueue_many(name, plain, [{}] * 30)
    tenants.work(concurrency=4)
    assert [tenants.counts(name) for name in tenants.names] == [{"done": 30}] * 8

    statements = Counter()

    def count(_, __, statement, *___):
        if threading.current_thread().name in ("sqla_queue coordinator", "sqla_queue claimer"):
            statements[statement.split()[0]] += 1

    event.listen(Engine, "before_cursor_execute", count)
    try:
        with tenants.jobs.worker():
            statements.clear()
            wait_until(lambda: statements["EXECUTE"] > 30)
            assert statements.keys() == {"EXECUTE"}
            ours = "datname = current_database() AND application_name LIKE 'sqla_queue%%'"
            assert len(tenants.sql(f"SELECT pid FROM pg_stat_activity WHERE {ours}")) <= 5
            [seen] = tenants.call("acme", tenants.jobs.workers)
            tenants.sql("UPDATE acme.jobs_registry SET updated_at = now() - interval '1 minute'")
            assert tenants.call("acme", tenants.jobs.workers)[0].is_alive, seen
    finally:
        event.remove(Engine, "before_cursor_execute", count)


def start(run, tenants, *options):
    return run("worker", *options, application="tests.faults.tenant_workload:jobs").started()


def test_a_sidecar_keeps_a_tenants_lease_while_its_handler_holds_the_gil(tenants, run):
    job = tenants.enqueue("bolt", tenants.jobs.named("hog"), seconds=4)
    start(run, tenants, "--lease", 1)
    wait_until(lambda: tenants.counts("bolt") == {"processing": 1})
    with tenants.jobs.worker(lease=1):  # it would take the job back
        assert tenants.call("bolt", tenants.jobs.wait, job) == ["bolt", 1]


def test_a_supervisor_frees_a_crashed_workers_jobs_in_their_schema(tenants, run):
    jobs = {name: tenants.enqueue(name, tenants.jobs.named("crash")) for name in tenants.names}
    start(run, tenants, "--processes", 1, "--lease", 3600, "--schema", "bolt")
    assert tenants.call("bolt", tenants.jobs.wait, jobs["bolt"]) == ["bolt", 2]
    assert tenants.counts("acme") == {"pending": 1}
