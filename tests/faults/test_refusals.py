"""Whatever the database refuses for one row, at any stage, the other jobs go on."""

import os
import signal
import threading

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from sqla_queue import Context, Limit
from sqla_queue.jobs import presence
from sqla_queue.monitoring.doctor import diagnose
from sqla_queue.testing import drain
from sqla_queue.worker import locked_unique
from tests.chaos.proxy import CLAIM
from tests.support.app import Effect, Email, Job
from tests.support.roles import as_plain_role
from tests.support.rules import lift, raise_when
from tests.support.waiting import wait_until

BAD = {"tenant_id": 13}
IS_BAD = "NEW.tenant_id = 13"
LAPSED = (
    "UPDATE jobs SET status = 'processing', attempts = 1, claim_token = id,"
    " lease_expires_at = now() - interval '1 s'"
)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def note(app, runs):
    @app.jobs.task
    def note(number: int):
        runs.append(number)

    return note


def with_one_bad(app, task, good=20):
    """Job 0 is the bad one, and stands among the others."""
    app.enqueue_many(task, [{"number": n} for n in range(1, 4)])
    bad = app.enqueue(task.using(columns=BAD), 0)
    app.enqueue_many(task, [{"number": n} for n in range(4, good + 1)])
    return bad


def reported(app):
    with app.Session() as session:
        return [each for worker in app.jobs.workers(session) for each in worker.refusals]


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(presence, "REPORT_EVERY", 0.1)


@pytest.mark.parametrize(
    "rule",
    [
        {"table": "jobs_history", "on": "INSERT", "code": "42501"},
        {"table": "jobs_history", "on": "INSERT", "code": "40001"},
        {"table": "jobs_history", "on": "INSERT", "code": "57014", "deferred": True},
    ],
    ids=lambda rule: rule["code"],
)
def test_refused_completion_is_dead_without_a_second_run(app, note, runs, rule):
    bad = with_one_bad(app, note)
    raise_when(app, IS_BAD, **rule)
    app.work()
    assert app.counts() == {"done": 20, "dead": 1}
    assert app.get(bad).last_error == "The database refused its outcome: on legal hold"
    assert sorted(runs) == list(range(21))


def test_every_driver_tells_a_trigger_from_a_missing_privilege(app, tasks, make_queue, driver):
    jobs = make_queue(app.url, driver)
    jobs.task(name="quick")(lambda number: None)
    bad = with_one_bad(app, app.jobs.task(name="quick")(lambda number: None))
    raise_when(app, IS_BAD, table="jobs_history", on="INSERT")
    jobs.worker(burst=True).run()
    assert app.counts() == {"done": 20, "dead": 1}
    assert "on legal hold" in app.get(bad).last_error


@pytest.mark.parametrize("code", ["42501", "40001"])
def test_refused_completion_undoes_the_handlers_writes_and_ends(app, code):
    @app.jobs.task
    def write(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    bad = with_one_bad(app, write)
    raise_when(app, IS_BAD, table="jobs_history", on="INSERT", code=code)
    with app.jobs.worker():
        wait_until(lambda: app.counts() == {"done": 20, "dead": 1})
    assert "on legal hold" in app.get(bad).last_error
    assert (app.get(bad).attempts, app.effects()) == (1, list(range(1, 21)))


def test_row_that_takes_no_write_is_reported_and_finished_later_without_a_second_run(
    app, note, runs, caplog
):
    bad = with_one_bad(app, note)
    raise_when(app, "OLD.tenant_id = 13 AND OLD.status = 'processing'")
    raise_when(app, "OLD.tenant_id = 13", on="DELETE")
    with app.jobs.worker() as worker:
        wait_until(lambda: app.counts() == {"done": 20, "processing": 1})
        message = "The database refused its outcome: on legal hold"
        wait_until(lambda: presence.RefusalReport(message, 1, [str(bad)]) in reported(app))
        assert worker.health()
        lift(app)
        wait_until(lambda: app.counts() == {"done": 21} and not reported(app))
    assert sorted(runs) == list(range(21))
    assert caplog.text.count(message) == 1


def test_retry_that_a_unique_index_refuses_is_dead_with_both_errors(app):
    @app.emails.handler(backoff=3600)
    def deliver(email: Email):
        raise ValueError("No route")

    with app.Session.begin() as session:
        for region in ("eu", "us", "eu", "asia"):
            session.enqueue(Email(region=region))
    app.sql(
        "CREATE UNIQUE INDEX one_retry ON emails (region)"
        " WHERE queue_status = 'pending' AND queue_last_error IS NOT NULL"
    )
    app.emails.worker(burst=True).run()
    assert sorted(app.sql("SELECT queue_status FROM emails")) == ["dead", *["pending"] * 3]
    [[error]] = app.sql("SELECT queue_errors FROM emails WHERE queue_status = 'dead'")
    assert '"one_retry"' in error["error"]
    assert "No route" in error["traceback"]


@pytest.mark.parametrize("writes", [False, True])
def test_revoked_privilege_kills_no_job(app, writes, caplog):
    with as_plain_role(app) as plain:

        @plain.jobs.task(max_attempts=1)
        def write(ctx: Context, number: int):
            if writes:
                ctx.session.add(Effect(id=number, number=number))

        with_one_bad(plain, write, good=5)
        app.sql(f"REVOKE INSERT ON jobs_history FROM {plain.url.username}")
        with plain.jobs.worker():
            wait_until(lambda: caplog.text.count("denied for table jobs_history") > 5 * writes)
            app.sql(f"GRANT INSERT ON jobs_history TO {plain.url.username}")
            wait_until(lambda: not writes or app.counts() == {"pending": 6})
            app.sql("UPDATE jobs SET run_at = now() WHERE status = 'pending'")
            wait_until(lambda: app.counts() == {"done": 6})


def test_trigger_that_is_broken_for_every_row_kills_no_job(app, note, runs):
    with_one_bad(app, note)
    app.sql(
        "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN INSERT INTO audits VALUES (OLD.id); RETURN NULL; END $$"
    )
    app.sql("CREATE TRIGGER audit AFTER DELETE ON jobs FOR EACH ROW EXECUTE FUNCTION audit()")
    with app.jobs.worker(concurrency=2):
        wait_until(lambda: [each.count for each in reported(app)] == [21])
        app.sql("CREATE TABLE audits (id bigint)")
        wait_until(lambda: app.counts() == {"done": 21})
    assert sorted(runs) == list(range(21))


def test_trigger_that_waits_for_an_open_transaction_holds_up_only_its_job(app, note):
    with_one_bad(app, note)
    app.sql(
        "CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN PERFORM pg_advisory_xact_lock(OLD.tenant_id); RETURN NULL; END $$"
    )
    app.sql("CREATE TRIGGER tally AFTER DELETE ON jobs FOR EACH ROW EXECUTE FUNCTION tally()")
    with app.engine.connect() as user:
        user.execute(text("SELECT pg_advisory_xact_lock(13)"))
        with app.jobs.worker(concurrency=4):
            wait_until(lambda: app.counts() == {"done": 20, "processing": 1})
            user.rollback()
            wait_until(lambda: app.counts() == {"done": 21})


def test_refused_renewal_and_progress_cost_no_other_job_its_lease(app):
    may_end = threading.Event()

    @app.jobs.task
    def long(ctx: Context, number: int):
        ctx.progress(1, 2)
        wait_until(lambda: may_end.is_set() or ctx.cancelled)

    bad = with_one_bad(app, long, good=4)
    quiet = app.enqueue(long.using(columns={"tenant_id": 14}), 5)
    app.sql("ALTER TABLE jobs ADD CHECK (tenant_id <> 14 OR progress IS NULL)")
    raise_when(app, f"{IS_BAD} AND OLD.status = 'processing' AND NEW.status = 'processing'")
    with app.jobs.worker(lease=3):
        wait_until(lambda: app.get(bad).status == "dead")
        assert app.get(quiet).progress
        renewed = "SELECT id FROM jobs WHERE lease_expires_at > started_at + interval '3.5 s'"
        wait_until(lambda: len(app.sql(renewed)) == 5)
        may_end.set()
        wait_until(lambda: app.counts() == {"done": 5, "dead": 1})
    assert app.get(bad).last_error == "The database refused its lease's renewal: on legal hold"


def test_expired_leases_are_taken_back_beside_those_that_are_refused(app, note):
    dead = with_one_bad(app, note)
    frozen = app.enqueue(note.using(columns={"tenant_id": 14}), 21)
    app.sql(LAPSED)
    raise_when(app, f"({IS_BAD} AND NEW.status = 'pending') OR NEW.tenant_id = 14")
    with app.jobs.worker(lease=1):
        wait_until(lambda: app.counts() == {"done": 20, "dead": 1, "processing": 1})
        wait_until(lambda: [each.examples for each in reported(app)] == [[str(frozen)]])
        lift(app)
        wait_until(lambda: app.get(frozen).status == "done")
    assert "refused its return to the queue: on legal hold" in app.get(dead).last_error


@pytest.mark.slow
def test_crashed_workers_jobs_are_freed_beside_one_that_is_refused(
    app, tasks, run, traces, open_gate
):
    with_one_bad(app, tasks.gated, good=4)
    raise_when(app, "OLD.tenant_id = 13 AND OLD.status = 'processing'")
    run("worker", "--processes", 1, "--lease", 600)
    [process] = wait_until(lambda: traces("gated0"))
    os.kill(process, signal.SIGKILL)
    open_gate()
    wait_until(lambda: app.effects() == [1, 2, 3, 4])


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "AUTOCOMMIT"])
def test_session_claim_passes_over_refused_rows_and_keeps_the_transaction(app, note, isolation):
    dead = with_one_bad(app, note, good=6)
    frozen = app.enqueue(note.using(columns={"tenant_id": 14}, priority=1), 7)
    lapsed = [app.enqueue(note.using(columns={"tenant_id": n}), n) for n in (14, 15)]
    app.sql(f"{LAPSED} WHERE id >= {lapsed[0]}")
    raise_when(app, f"({IS_BAD} AND NEW.status = 'processing') OR NEW.tenant_id = 14")
    engine = app.engine.execution_options(isolation_level=isolation)

    def claim_all():
        with app.Session(bind=engine) as session, session.begin():
            session.add(Effect(number=1))
            while jobs := session.claim(Job, limit=3):
                session.complete(jobs)
            assert session.scalar(text("SHOW enable_seqscan")) == "on"
        return app.counts()

    assert claim_all()["done"] == 7
    assert app.effects() == [1]
    wait_until(lambda: claim_all() == {"done": 7, "dead": 1, "pending": 1, "processing": 1})
    assert app.get(dead).last_error == "The database refused its claim: on legal hold"
    lift(app)
    wait_until(lambda: claim_all() == {"done": 9, "dead": 1})
    assert app.get(frozen).attempts == 1


def test_drain_runs_the_other_jobs_and_then_raises_the_refusal(app, note, runs):
    with_one_bad(app, note, good=5)
    app.enqueue(note.using(columns={"tenant_id": 14}, priority=1), 6)
    app.enqueue(note.using(delay=30), 7)
    raise_when(app, IS_BAD, table="jobs_history", on="INSERT")
    app.sql("ALTER TABLE jobs ADD CONSTRAINT legacy CHECK (tenant_id <> 14) NOT VALID")
    with app.Session.begin() as session, pytest.raises(DBAPIError, match="legacy"):
        drain(session, app.jobs, advance=60)
    assert sorted(runs) == [0, 1, 2, 3, 4, 5, 7]
    assert app.counts() == {"done": 6, "dead": 1, "pending": 1}


REFUSED_CLAIMS = {
    "trigger": lambda app: raise_when(app, f"{IS_BAD} AND NEW.status = 'processing'", code="08006"),
    "deferred": lambda app: raise_when(
        app, f"{IS_BAD} AND NEW.status = 'processing'", deferred=True
    ),
    "policy": lambda app: app.sql(
        "ALTER TABLE jobs ENABLE ROW LEVEL SECURITY; CREATE POLICY hold ON jobs USING (true)"
        " WITH CHECK (tenant_id IS DISTINCT FROM 13 OR status <> 'processing')"
    ),
}


@pytest.mark.parametrize(
    ("rule", "options", "concurrency"),
    [("trigger", {}, 1), ("deferred", {"limit": Limit(running=5)}, 10), ("policy", {}, 10)],
)
def test_refused_claim_is_dead_and_the_others_run(app, rule, options, concurrency):
    with as_plain_role(app) as plain:
        task = plain.jobs.task(name="quick", **options)(lambda number: None)
        plain.enqueue(task.using(columns=BAD, priority=1), 0)
        bad = with_one_bad(plain, task)
        REFUSED_CLAIMS[rule](app)
        plain.work(concurrency=concurrency)
    assert app.counts() == {"done": 20, "dead": 2}
    cause = "row-level security" if rule == "policy" else "on legal hold"
    assert cause in app.get(bad).last_error


def test_rows_that_a_unique_index_refuses_only_side_by_side_are_found(app):
    app.emails.handler(lambda email: None)
    with app.Session.begin() as session:
        for region in ("eu", "us", "asia", "eu"):
            session.enqueue(Email(region=region))
    app.sql("CREATE UNIQUE INDEX busy ON emails (region) WHERE queue_status = 'processing'")
    app.emails.worker(burst=True).run()
    assert app.sql("SELECT queue_status FROM emails ORDER BY id") == [*["done"] * 3, "dead"]


def test_rows_under_a_check_that_is_not_valid_wait_quietly_until_it_goes(app, note, runs, caplog):
    app.enqueue_many(note.using(columns=BAD), [{"number": -1}] * 30)
    app.sql("ALTER TABLE jobs ADD CONSTRAINT legacy CHECK (tenant_id <> 13) NOT VALID")
    app.enqueue_many(note, [{"number": n} for n in range(50)])
    app.work()
    assert app.counts() == {"done": 50, "pending": 30}
    assert caplog.text.count('violates check constraint "legacy"') == 10

    with app.jobs.worker():
        wait_until(lambda: [each.count for each in reported(app)] == [30])
        with app.Session() as session:
            [finding] = [f for f in diagnose(session, app.jobs).findings if f.code == "refused_job"]
        assert "and 25 more: The database refused its claim" in finding.summary
        app.sql("ALTER TABLE jobs DROP CONSTRAINT legacy")
        wait_until(lambda: app.counts() == {"done": 80})


def test_rule_that_refuses_every_claim_kills_no_job(app, note):
    with_one_bad(app, note)
    raise_when(app, "NEW.status = 'processing'")
    with app.jobs.worker(concurrency=4):
        wait_until(lambda: [each.count for each in reported(app)] == [21])
        lift(app)
        wait_until(lambda: app.counts() == {"done": 21})


def test_rule_that_refuses_every_claim_and_comes_back_kills_no_job(app, note):
    def claim():
        with app.Session.begin() as session:
            return session.claim(Job, limit=50)

    app.enqueue_many(note, [{"number": n} for n in range(30)])
    raise_when(app, "NEW.status = 'processing'")
    assert claim() == []
    lift(app)
    wait_until(claim)
    app.sql("DELETE FROM lifted")
    assert claim() == []
    assert app.counts() == {"processing": 20, "pending": 10}


def test_rule_that_refuses_every_return_to_the_queue_kills_no_job(app, note):
    with_one_bad(app, note)
    app.sql(LAPSED)
    raise_when(app, "NEW.status = 'pending'")
    with app.Session.begin() as session:
        assert session.claim(Job) == []
    assert app.counts() == {"processing": 21}


def test_claim_that_is_refused_at_its_commit_leaves_the_others_in_order(app, runs):
    @app.jobs.task(limit=Limit(running=5))
    def limited(number: int):
        runs.append(number)

    with_one_bad(app, limited)
    REFUSED_CLAIMS["deferred"](app)
    app.work(concurrency=5)
    assert app.sql("SELECT id FROM jobs_history ORDER BY started_at, id") == [
        *range(1, 4),
        *range(5, 22),
    ]


def test_refused_adoption_holds_up_no_other_job(app, note):
    app.sql(
        "INSERT INTO jobs (task, payload, serial_key, tenant_id)"
        """ SELECT 'note', '{"number": 0}', n, n FROM generate_series(13, 15) n"""
    )
    raise_when(app, IS_BAD, deferred=True)
    app.work()
    assert app.counts() == {"done": 2, "pending": 1}


def test_rule_that_refuses_all_routing_kills_no_job(app):
    app.jobs.task(name="quick")(lambda: None)
    app.sql("INSERT INTO jobs (task) SELECT 'quick' FROM generate_series(1, 5)")
    raise_when(app, "NEW.status = 'pending'", deferred=True)
    with app.jobs.worker():
        wait_until(lambda: [each.count for each in reported(app)] == [5])
        lift(app)
        wait_until(lambda: app.counts() == {"done": 5})


def test_refused_relabelling_holds_up_no_other_job(app):
    app.jobs.task(name="quick", limit=Limit(running=5))(lambda: None)
    app.sql("INSERT INTO jobs (task, tenant_id) SELECT 'quick', generate_series(13, 20)")
    raise_when(app, f"({IS_BAD} AND NEW.status = 'pending') OR NEW.tenant_id = 14")
    app.work()
    assert app.counts() == {"done": 6, "dead": 1, "pending": 1}


def test_unique_key_that_cannot_be_freed_holds_up_no_other_job(app, note, monkeypatch):
    monkeypatch.setattr(locked_unique, "LONGEST_LOCKED", 0)
    calls = [note.using(unique="bad", columns=BAD), note.using(unique="good")]
    ids = [app.enqueue(each, 1) for each in calls]
    raise_when(app, f"{IS_BAD} AND NEW.status = 'pending'")
    with app.Session() as duplicates:
        for each in calls:
            duplicates.enqueue(each, 1)
        duplicates.flush()
        with app.jobs.worker():
            wait_until(lambda: app.sql("SELECT id FROM jobs WHERE started_at < now()") == ids[1:])
            wait_until(lambda: [each.examples for each in reported(app)] == [[str(ids[0])]])
            duplicates.rollback()
            wait_until(lambda: app.counts() == {"done": 2})


def test_job_that_cannot_be_isolated_is_dead_and_the_others_run(app, note):
    bad = with_one_bad(app, note)
    app.sql("UPDATE jobs SET lease_lapsed = true, max_attempts = 1 WHERE tenant_id = 13")
    raise_when(app, "NEW.isolated")
    app.work()
    assert app.counts() == {"done": 20, "dead": 1}
    assert "on legal hold" in app.get(bad).last_error


def test_job_that_cannot_be_handed_back_keeps_no_other_from_it(app, tasks, make_queue, proxy):
    bad = with_one_bad(app, tasks.write, good=5)
    raise_when(app, f"{IS_BAD} AND NEW.status = 'pending'")
    proxy.lose_reply(CLAIM)
    with make_queue(proxy.url).worker():
        wait_until(lambda: app.counts() == {"done": 5, "dead": 1})
    assert "on legal hold" in app.get(bad).last_error
