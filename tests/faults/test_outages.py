"""A worker whose connections, or whose server, go away."""

import logging
import threading

import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from sqla_queue import AsyncContext, Context, SchemaError
from sqla_queue.db import backends
from sqla_queue.handling.failures import MOST_FREE_RETRIES
from sqla_queue.testing.postgres import PostgresServer
from sqla_queue.worker import coordinator, pacing
from tests.chaos.proxy import CLAIM, COMMIT, Proxy
from tests.faults.workload import LISTENERS
from tests.support.app import App, Base, Effect
from tests.support.roles import as_plain_role
from tests.support.waiting import wait_until


def finish(app, job):
    wait_until(lambda: app.get(job).status in ("done", "dead"))
    return app.get(job).status, app.get(job).attempts


@pytest.fixture
def own_server():
    with PostgresServer(settings={"fsync": "off"}) as server:
        app = App(server.url)
        Base.metadata.create_all(app.engine)
        yield server, app
        app.engine.dispose()


def test_cut_connections_cost_the_next_jobs_nothing(app, tasks, make_queue, proxy, driver):
    with make_queue(proxy.url, driver).worker():
        for number in (0, 2):
            assert finish(app, app.enqueue(tasks.write, number)) == ("done", 1)
            job = app.enqueue(tasks.write_async, number + 1)
            assert finish(app, job) == ("done", 1)
            assert app.get(job).last_error is None
            proxy.cut()

    assert app.effects() == [0, 1, 2, 3]


@pytest.mark.slow
def test_work_resumes_after_every_connection_goes_half_open(app, tasks, make_queue, proxy, driver):
    with make_queue(proxy.url, driver).worker():
        finish(app, app.enqueue(tasks.write, 1))
        proxy.stall()

        assert finish(app, app.enqueue(tasks.write, 2)) == ("done", 1)


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["^INSERT INTO effects", "jobs_history", COMMIT])
def test_handler_on_a_half_open_connection_is_not_stuck(app, make_queue, proxy, driver, statement):
    jobs, traps = make_queue(proxy.url, driver), []

    def write(session):
        session.execute(text("SELECT 1"))
        after = "jobs_history" if statement == COMMIT else None
        traps.append(traps or proxy.lose_reply(statement, after=after, stall=True))
        session.add(Effect(number=1))

    @jobs.task
    def sync(ctx: Context):
        write(ctx.session)

    @jobs.task
    async def awaited(ctx: AsyncContext):
        await ctx.session.run_sync(write)

    job = app.enqueue(awaited if jobs._definition.binds.engine.dialect.is_async else sync)
    with jobs.worker():
        assert finish(app, job) == ("done", 1)

    assert traps[0].done()
    assert app.effects() == [1]


@pytest.mark.slow
def test_handlers_long_query_is_left_alone(app):
    @app.jobs.task
    def report(ctx: Context):
        ctx.session.execute(text("SELECT pg_sleep(6)"))

    job = app.enqueue(report)
    app.work()

    assert (app.get(job).status, app.get(job).last_error) == ("done", None)


def test_lost_reply_to_commit_has_no_second_effect(app, tasks, make_queue, proxy, driver):
    jobs = make_queue(proxy.url, driver)
    is_async = jobs._definition.binds.engine.dialect.is_async
    job = app.enqueue(tasks.write_async if is_async else tasks.write, 1)
    lost = proxy.lose_reply(COMMIT, after="(?s)DELETE FROM jobs.*jobs_history")
    jobs.worker(burst=True).run()

    assert lost.done()
    assert finish(app, job) == ("done", 1)
    assert app.effects() == [1]


def test_lost_reply_to_a_claim_strands_nothing(app, tasks, make_queue, proxy):
    job = app.enqueue(tasks.write, 1)
    lost = proxy.lose_reply(CLAIM)
    with make_queue(proxy.url).worker(lease=600):
        assert finish(app, job) == ("done", 1)
    assert lost.done()


def test_outcome_is_written_on_a_new_connection(app, make_queue, proxy):
    jobs, runs = make_queue(proxy.url), []

    @jobs.task
    def pull_the_plug():
        runs.append(proxy.cut())

    job = app.enqueue(pull_the_plug)
    jobs.worker(burst=True).run()

    assert finish(app, job) == ("done", 1)
    assert len(runs) == 1


@pytest.mark.parametrize("connection", ["handler", "committer"])
def test_stale_pooled_connection_costs_no_attempt(app, connection):
    @app.jobs.task(max_attempts=1)
    def write(ctx: Context):
        ctx.session.add(Effect(number=1))
        if connection == "handler":
            ctx.session.flush()

    with app.jobs.worker():
        finish(app, app.enqueue(write))
        assert app.sql(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE"
            f" datname = current_database() AND application_name LIKE 'sqla_queue {connection}%'"
        ) == [True]

        assert finish(app, app.enqueue(write)) == ("done", 1)
    assert app.effects() == [1, 1]


@pytest.mark.slow
def test_job_that_always_breaks_its_connection_still_ends(app):
    runs = []

    @app.jobs.task(max_attempts=1)
    def hang_up(ctx: Context):
        runs.append(ctx.attempt)
        ctx.session.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    with app.jobs.worker():
        assert finish(app, app.enqueue(hang_up)) == ("dead", 1)
    assert len(runs) == MOST_FREE_RETRIES + 1


def test_handlers_that_deadlock_are_retried_at_no_cost(app):
    app.sql("INSERT INTO orders (email, receipts) VALUES ('a', 0), ('b', 0)")
    both_hold_one, runs = threading.Barrier(2), []
    count_receipt = text("UPDATE orders SET receipts = receipts + 1 WHERE email = :email")

    @app.jobs.task(max_attempts=1)
    def cross(ctx: Context, first: str, second: str):
        runs.append(first)
        ctx.session.execute(text("SET LOCAL deadlock_timeout = '50ms'"))
        ctx.session.execute(count_receipt, {"email": first})
        if len(runs) <= 2:
            both_hold_one.wait()
        ctx.session.execute(count_receipt, {"email": second})

    jobs = [app.enqueue(cross, "a", "b"), app.enqueue(cross, "b", "a")]
    with app.jobs.worker():
        assert [finish(app, job) for job in jobs] == [("done", 1)] * 2
    assert len(runs) == 3
    assert app.sql("SELECT receipts FROM orders") == [2, 2]


@pytest.mark.parametrize("code", ["40P01", "40001"])
def test_workers_own_statement_is_retried_after_a_conflict(app, code):
    app.sql("CREATE SEQUENCE tries")
    app.sql(
        "CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        f" IF nextval('tries') % 3 <> 0 THEN RAISE USING ERRCODE = '{code}'; END IF;"
        " RETURN NULL; END $$"
    )
    app.sql(
        "CREATE TRIGGER lose AFTER UPDATE OR DELETE ON jobs FOR EACH ROW EXECUTE FUNCTION lose()"
    )
    runs = []
    job = app.enqueue(app.jobs.task(name="note")(lambda: runs.append(1)))
    app.work()

    assert (finish(app, job), runs) == (("done", 1), [1])
    assert app.sql("SELECT last_value FROM tries")[0] >= 6


def test_listener_that_is_dropped_listens_again(app, tasks, make_queue, driver, monkeypatch):
    monkeypatch.setattr(pacing, "FIRST_POLL", 600)
    monkeypatch.setattr(pacing, "LAST_POLL", 600)
    with make_queue(app.url, driver).worker():
        [first] = wait_until(lambda: app.sql(LISTENERS))
        # Nothing announces this one, so only the look after reconnecting can find it.
        [missed] = app.sql(
            """INSERT INTO jobs (task, payload) VALUES ('write', '{"number": 1}') RETURNING id"""
        )
        app.sql("SELECT pg_terminate_backend(:pid)", pid=first)
        finish(app, missed)
        wait_until(lambda: set(app.sql(LISTENERS)) - {first})

        assert finish(app, app.enqueue(tasks.write, 2)) == ("done", 1)


@pytest.mark.slow
def test_half_open_listener_is_replaced_and_dropped_by_the_server(app, make_queue, proxy):
    with make_queue(proxy.url).worker():
        [deaf] = wait_until(lambda: app.sql(LISTENERS))
        proxy.stall()
        [hearing] = wait_until(lambda: set(app.sql(LISTENERS)) - {deaf})
        with app.engine.begin() as connection:
            backends.end_deaf_listeners(connection, "sqla_queue listener", silent_for=3)

        wait_until(lambda: app.sql(LISTENERS) == [hearing])


def test_worker_that_starts_before_its_server_waits_for_it(
    app, tasks, make_queue, proxy, driver, caplog
):
    job = app.enqueue(tasks.write, 1)
    proxy.refuse()
    with make_queue(proxy.url, driver).worker() as worker:
        assert "cannot connect" in worker.health().problems[0]
        proxy.restore()

        assert finish(app, job) == ("done", 1)
    assert caplog.text.count("will try again") == 1
    assert app.url.password not in caplog.text


def test_worker_that_waits_for_its_server_can_be_stopped(make_queue, proxy):
    proxy.refuse()
    with make_queue(proxy.url).worker() as worker:
        pass

    assert worker.health().problems == ["it has stopped"]


def test_burst_does_not_wait_for_its_server_for_ever(make_queue, proxy, monkeypatch):
    monkeypatch.setattr(coordinator, "_BURST_CONNECT_TIMEOUT", 0.1)
    proxy.refuse()

    with pytest.raises(OperationalError):
        make_queue(proxy.url).worker(burst=True).run()


@pytest.mark.parametrize(
    "refusal", ["ALTER ROLE {role} NOLOGIN", "REVOKE CONNECT ON DATABASE {database} FROM PUBLIC"]
)
def test_worker_does_not_wait_for_a_server_that_refuses_its_role(app, make_queue, refusal):
    with as_plain_role(app) as plain:
        app.sql(refusal.format(role=plain.url.username, database=app.url.database))

        with pytest.raises(OperationalError), make_queue(plain.url).worker():
            pass


def test_listen_url_may_be_written_for_asyncpg(app, make_queue):
    url = app.url.set(drivername="postgresql+asyncpg").update_query_dict({"ssl": "disable"})
    with make_queue(app.url).worker(listen_url=url):
        wait_until(lambda: app.sql(LISTENERS))


def test_clean_stop_logs_no_warning_and_leaves_no_connection(
    app, tasks, make_queue, proxy, driver, caplog
):
    jobs = make_queue(proxy.url, driver)
    with caplog.at_level(logging.WARNING), jobs.worker():
        finish(app, app.enqueue(tasks.write_async, 1))

    assert caplog.text == ""
    wait_until(lambda: proxy.connections == 0)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("DROP TABLE jobs", "table jobs does not exist"),
        ("ALTER TABLE jobs DROP COLUMN progress", "table jobs lacks progress"),
    ],
)
def test_worker_refuses_a_schema_that_is_behind(app, make_queue, change, complaint):
    app.sql(change)

    with pytest.raises(SchemaError, match=f"{complaint}.*alembic upgrade head"):
        make_queue(app.url).worker().run()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_server_restart_costs_running_jobs_nothing(
    own_server, make_queue, driver, mode, in_folder, traces, open_gate
):
    server, app = own_server
    jobs = make_queue(server.url, driver)
    job = app.enqueue(jobs.tasks["gated"].using(max_attempts=1), 1)
    with jobs.worker():
        wait_until(lambda: traces("gated1"))
        server.stop(mode)
        open_gate()
        server.start()
        app.engine.dispose()

        assert finish(app, job) == ("done", 1)
    assert app.effects() == [1]


@pytest.mark.slow
def test_outage_longer_than_the_lease_takes_no_job_from_a_live_worker(
    app, tasks, make_queue, proxy, in_folder, traces, open_gate
):
    job = app.enqueue(tasks.gated, 1)
    with make_queue(proxy.url).worker(lease=1) as first:
        wait_until(lambda: traces("gated1"))
        with make_queue(proxy.url).worker(lease=1):
            proxy.refuse()
            wait_until(
                lambda: app.sql("SELECT lease_expires_at < now() - interval '1 s' FROM jobs")[0]
            )
            proxy.restore()
            wait_until(first.health)
            wait_until(lambda: app.sql("SELECT lease_expires_at > now() FROM jobs")[0])
            open_gate()

            assert finish(app, job) == ("done", 1)


@pytest.mark.slow
def test_worker_sits_out_a_read_only_node_and_follows_the_failover(
    own_server, make_queue, driver, caplog
):
    primary, app = own_server
    with primary.standby() as standby, Proxy(primary.url) as proxy:
        jobs = make_queue(proxy.url, driver)
        with jobs.worker():
            finish(app, app.enqueue(jobs.tasks["write"], 1))
            proxy.redirect(standby.url)
            proxy.cut()
            job = app.enqueue(jobs.tasks["write"], 2)
            wait_until(lambda: "read-only transaction" in caplog.text)
            proxy.redirect(primary.url)  # the connections to the standby stay open

            assert finish(app, job) == ("done", 1)
