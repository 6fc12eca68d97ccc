"""Through the real PgBouncer, in transaction mode, with no driver setting."""

import asyncio
import threading

import pytest
from sqlalchemy import create_engine, select, text
from sqlalchemy.ext.asyncio import AsyncEngine

from sqla_queue import AsyncQueueSession, JobQueue, QueueSession
from sqla_queue.connections import tracking
from sqla_queue.db import precompiled, transactions
from sqla_queue.testing.postgres import scratch_database
from sqla_queue.worker import listener, pacing
from tests.faults import workload
from tests.faults.workload import LISTENERS
from tests.support.app import Effect, Job
from tests.support.pgbouncer import needs_pgbouncer, pooled_server, through_pooler
from tests.support.waiting import wait_until

BACKENDS = 3
SESSION_STATE = """
SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN
    ('application_name', 'client_encoding')  -- which PgBouncer sets for each client
UNION ALL SELECT statement FROM pg_prepared_statements
UNION ALL SELECT pg_listening_channels()
UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""
KILL_WRITING_CLAIMER = """
SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_activity
WHERE application_name = 'sqla_queue claimer' AND backend_xid IS NOT NULL
"""

pytestmark = needs_pgbouncer


@pytest.fixture(scope="module")
def server():
    with pooled_server(BACKENDS) as server:
        yield server


@pytest.fixture
def url(server):
    with scratch_database(server.url) as url:
        yield url


@pytest.fixture
def pooled_url(app):
    url = through_pooler(app.url)
    session_state(url)  # opens all the backends, so that transactions go round them
    return url


def session_state(url):
    """All that is left on the pooler's server connections."""
    engine = create_engine(url)
    connections = [engine.connect() for _ in range(BACKENDS)]
    state = [left for each in connections for left in each.scalars(text(SESSION_STATE))]
    for each in connections:
        each.close()
    engine.dispose()
    return state


def produce(jobs, count):
    """Often enough, on one connection, for any driver to start preparing its statements."""
    engine = jobs._definition.binds.engine

    def place(session, number):
        session.enqueue(jobs.tasks["write_async" if number % 2 else "write"], number)
        session.enqueue_many(jobs.tasks["write"], [{"number": count + number}])
        session.execute(select(Effect).execution_options(yield_per=5)).all()
        session.commit()

    async def place_all():
        async with AsyncQueueSession(AsyncEngine(engine)) as session:
            for number in range(count):
                await session.run_sync(place, number)
        await AsyncEngine(engine).dispose()

    if engine.dialect.is_async:
        asyncio.run(place_all())
    else:
        with QueueSession(engine) as session:
            for number in range(count):
                place(session, number)


def test_producers_and_workers_need_no_setting_and_leave_no_state(
    app, make_queue, pooled_url, driver, caplog
):
    jobs = make_queue(pooled_url, driver)
    produce(jobs, 10)
    jobs.worker(burst=True, concurrency=2).run()

    assert app.effects() == list(range(20))
    assert app.sql("SELECT DISTINCT attempts FROM jobs_history WHERE errors IS NULL") == [1]
    assert caplog.text == ""
    assert session_state(pooled_url) == []


def test_connection_opened_before_the_queue_was_defined_is_covered(app, pooled_url):
    engine = create_engine(pooled_url)
    engine.connect().close()
    produce(workload.define(engine), 10)
    engine.dispose()

    assert app.counts() == {"pending": 20}


def test_direct_connections_keep_preparing(app):
    with app.engine.connect() as connection:
        assert not tracking.is_pooled(connection.connection)
        assert getattr(connection.connection.driver_connection, "prepare_threshold", 5) == 5


def test_worker_polls_when_it_cannot_listen(app, tasks, make_queue, pooled_url, caplog):
    with caplog.at_level("INFO"), make_queue(pooled_url).worker():
        wait_until(lambda: "this worker polls" in caplog.text)
        app.enqueue(tasks.write, 1)

        wait_until(app.effects)


def test_listen_url_wakes_a_worker_that_would_not_poll(
    app, tasks, make_queue, pooled_url, monkeypatch
):
    for name in ("FIRST_POLL", "LAST_POLL"):
        monkeypatch.setattr(pacing, name, 600)
    monkeypatch.setattr(listener, "_POLL_EVERY", 600)
    direct = app.url.set(drivername="postgres").render_as_string(hide_password=False)
    with make_queue(pooled_url).worker(listen_url=direct):
        wait_until(lambda: app.sql(LISTENERS))
        app.enqueue(tasks.write, 1)

        wait_until(app.effects)


@pytest.mark.slow
def test_leases_are_kept_through_the_pooler_while_the_gil_is_held(
    app, tasks, run, pooled_url, driver
):
    job = app.enqueue(tasks.crunch, 3)
    url = pooled_url.set(drivername=f"postgresql+{driver.split()[0]}")
    with workload.idle_queue(app.engine).worker(lease=0.3):
        assert run("worker", "--processes", 1, "--lease", 1.5, "--burst", url=url).exit_code() == 0

    assert (app.get(job).status, app.get(job).attempts) == ("done", 1)


def test_completions_that_ride_with_a_claim_outlast_its_lost_commit(app, pooled_url, monkeypatch):
    jobs, runs, killed = JobQueue(Job, create_engine(pooled_url)), [], []
    app.enqueue_many(jobs.task(name="note")(lambda n: runs.append(n)), [{"n": n} for n in range(8)])

    def kill_before_commit(connection, statement):
        is_claimer = threading.current_thread().name.endswith("claimer")
        if is_claimer and statement == "COMMIT" and runs and not killed:
            killed.extend(app.sql(KILL_WRITING_CLAIMER))
        precompiled.command(connection, statement)

    monkeypatch.setattr(transactions, "command", kill_before_commit)
    with jobs.worker(concurrency=2, lease=3):
        wait_until(lambda: app.counts() == {"done": 8})
    assert killed
    assert sorted(runs) == list(range(8))
