"""Servers on which nobody is a superuser, and some of the usual functions are refused."""

import json
import secrets
import signal
from datetime import UTC, datetime

import pytest
from sqlalchemy import create_engine, event, text

from sqla_queue import JobQueue
from sqla_queue.db import backends
from sqla_queue.monitoring import scrape
from sqla_queue.testing.postgres import scratch_database
from tests.migration.project import JOB, Project
from tests.support import stand_ins
from tests.support.app import App, Base, Job
from tests.support.maintaining import (
    INVALID_INDEXES,
    churn,
    examine,
    maintain,
    open_transaction,
    outside_transaction,
)
from tests.support.pgbouncer import needs_pgbouncer, pooled_server, start_pooler, through_pooler
from tests.support.waiting import wait_until

POOLERS = {"transaction": 6441, "session": 6442}


@pytest.fixture(scope="module")
def server():
    """`owner` owns the tables and has no other right. `first` and `second` log in for it."""
    with pooled_server(1) as server:
        admin, password = App(server.url), server.url.password
        admin.sql(f"CREATE ROLE owner LOGIN PASSWORD '{password}'")
        for name in ("first", "second"):
            admin.sql(f"CREATE ROLE {name} LOGIN NOINHERIT PASSWORD '{password}' IN ROLE owner")
        for mode, port in POOLERS.items():
            start_pooler(server, server.url.set(username="owner"), port, 25, mode)
        admin.engine.dispose()
        yield server


pytestmark = needs_pgbouncer


@pytest.fixture
def url(server):
    with scratch_database(server.url) as url:
        yield url


@pytest.fixture
def admin(url):
    admin = App(url)
    admin.sql("GRANT CREATE ON SCHEMA public TO owner")
    yield admin
    admin.sql("REVOKE pg_signal_backend FROM owner")
    admin.engine.dispose()


@pytest.fixture
def app(admin):
    app = App(admin.url.set(username="owner"))
    Base.metadata.create_all(app.engine)
    yield app
    app.engine.dispose()


@pytest.fixture
def login(admin):
    """An engine that logs in under one name, and sets the owner's role as it connects."""
    engines = []

    def login(name):
        engines.append(engine := create_engine(admin.url.set(username=name)))

        @event.listens_for(engine, "connect")
        def set_role(connection, _):
            connection.cursor().execute("SET ROLE owner")
            connection.commit()

        return engine

    yield login
    for engine in engines:
        engine.dispose()


def measured(app):
    return {each.name for each in scrape.read(app.jobs)}


def test_only_the_wal_is_missing_where_its_functions_raise(app, admin):
    maintain(app.jobs)  # leaves a sample that has a position
    everything, readings = measured(app), [each.name for each in examine(app).readings]
    stand_ins.imitate_aurora(admin)

    assert everything - measured(app) == {"wal_written_bytes_total"}
    for _ in range(2):
        diagnosis = examine(app)
        assert [each.name for each in diagnosis.readings] == readings
        assert "This server does not tell how much WAL it writes" in diagnosis.unseen
        assert not any("Could not check" in line for line in diagnosis.unseen)
        report = maintain(app.jobs)
        assert report.refused + report.put_off == []


@pytest.mark.parametrize(
    "right",
    [
        "SELECT ON pg_stat_activity",
        "SELECT ON pg_replication_slots, pg_prepared_xacts",
        "EXECUTE ON FUNCTION pg_terminate_backend, pg_current_wal_insert_lsn",
    ],
)
def test_jobs_run_where_the_servers_views_are_revoked(app, admin, tasks, make_queue, right, caplog):
    admin.sql(f"REVOKE {right} FROM PUBLIC")
    app.enqueue_many(tasks.write.using(serial="one"), [{"number": n} for n in range(20)])
    make_queue(app.url).worker(burst=True).run()

    assert app.effects() == list(range(20))
    assert "jobs" in measured(app)
    assert maintain(app.jobs).refused == []
    assert caplog.text == ""


def end_transaction(victim, ender):
    """Leave a handler's transaction open on one engine, and have the other end it."""
    name = secrets.token_hex(4)
    with victim.connect() as idle, victim.connect() as busy, ender.connect() as connection:
        for each in (idle, busy):
            each.exec_driver_sql(f"SET application_name = '{name}'")
            each.commit()
        busy.exec_driver_sql("LOCK orders")
        ending = backends.end_abandoned_transactions(connection, name, 0, datetime.now(UTC))
        assert connection.scalar(text("SELECT current_user")) == "owner"
        if ending.ended:
            connection.exec_driver_sql("LOCK orders")
        busy.invalidate()
        idle.exec_driver_sql("SELECT 1")
    return ending


def test_transactions_of_the_same_login_are_ended_despite_set_role(app, login):
    assert end_transaction(login("first"), login("first")) == (1, set())


def test_transactions_of_another_login_are_ended_given_the_right(app, admin, login):
    assert end_transaction(login("first"), login("second")) == (0, {"first"})
    admin.sql("GRANT pg_signal_backend TO owner")
    assert end_transaction(login("first"), login("second")) == (1, set())
    assert end_transaction(admin.engine, login("second")) == (0, {"postgres"})


def test_worker_says_which_right_it_lacks(app, make_queue, login, caplog):
    app.sql(
        "INSERT INTO jobs_registry VALUES ('worker', 'silent', :data, now() - interval '1 minute')",
        data=json.dumps({"lease": 1, "application_name": "its handlers"}),
    )
    with open_transaction(login("first"), "SET application_name = 'its handlers'"):
        make_queue(app.url).worker(burst=True).run()
    assert caplog.text.count("those of first: GRANT pg_signal_backend") == 1


@pytest.mark.parametrize(
    "way", ["set role", "own name", pytest.param("pooler", marks=pytest.mark.slow)]
)
def test_locks_of_a_stopped_worker_are_released(app, tasks, run, traces, open_gate, way):
    url = app.url.set(username="first").update_query_dict({"options": "-c role=owner"})
    if way == "own name":
        url = url.update_query_dict({"application_name": "shop"})
    if way == "pooler":
        url = through_pooler(app.url, POOLERS["transaction"])
    app.sql("INSERT INTO orders (email, receipts) VALUES ('ada@example.com', 0)")
    app.enqueue(tasks.gated, 1, locks_orders=True)
    sleeper = run("worker", "--lease", 1, url=url)
    wait_until(lambda: traces("gated1"))
    sleeper.signal(signal.SIGSTOP)
    open_gate()

    run("worker", "--lease", 1, url=url)
    wait_until(lambda: app.sql("SELECT receipts FROM orders") == [1])


@pytest.mark.parametrize("holder", ["first", "second"])
def test_no_rebuild_starts_behind_a_transaction_whose_age_is_hidden(
    app, login, holder, monkeypatch
):
    monkeypatch.setattr("sqla_queue.maintenance.bloat.SMALLEST_BLOAT", 2**18)
    monkeypatch.setattr("sqla_queue.maintenance.live_table._SHORT_TRANSACTION", 0.1)
    app.sql("ALTER TABLE jobs SET (autovacuum_enabled = off, vacuum_truncate = on)")
    churn(app, 8_000)
    outside_transaction(app, "VACUUM ANALYZE jobs")
    jobs = JobQueue(Job, login("first"))
    with open_transaction(login(holder), "SELECT FROM jobs"):
        assert "wait for a vacuum or an old transaction" in " ".join(maintain(jobs).put_off)
        assert app.sql(INVALID_INDEXES) == []
    wait_until(lambda: "Rebuilt index jobs_claim" in maintain(jobs).done)


@pytest.mark.parametrize("mode", POOLERS)
def test_the_owner_migrates_through_a_pooler(admin, tmp_path, monkeypatch, server, mode):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with Project(tmp_path, through_pooler(admin.url, POOLERS[mode]), server.url) as project:
        project.write_models(JOB)
        project.autogenerate()
        project.alembic("upgrade", "head")
        project.alembic("check")
    assert admin.sql("SELECT tableowner FROM pg_tables WHERE tablename = 'jobs'") == ["owner"]


@pytest.mark.parametrize("mode", ["transaction", pytest.param("session", marks=pytest.mark.slow)])
def test_every_command_serves_the_owner_through_a_pooler(app, admin, tasks, run, mode):
    stand_ins.imitate_aurora(admin)
    url = through_pooler(app.url, POOLERS[mode])

    def output(*command):
        process = run(*command, url=url)
        assert process.exit_code() == 0, process.output
        return process.output

    app.enqueue(tasks.write, 1)
    app.enqueue(tasks.connect_elsewhere.using(max_attempts=1))
    run("worker", url=url).started()
    wait_until(lambda: app.counts() == {"done": 1, "dead": 1})

    assert "Healthy" in output("health")
    assert 'sqla_queue_up{table="jobs"} 1' in output("metrics")
    assert "connect_elsewhere" in output("dead")
    assert "default" in output("status")
    assert "Could not check" not in output("doctor")
    wait_until(lambda: run("maintain", url=url).exit_code() == 0)
    assert json.loads(output("list", "--json"))
