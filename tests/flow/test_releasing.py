"""No locked or refused waiting job holds up the others, and releasing gets no dearer with age."""

import logging
import threading
from collections import defaultdict
from contextlib import contextmanager

import pytest
from sqlalchemy import text

from sqla_queue import Context
from sqla_queue.jobs import bookmarks, dependencies, release, signal_reader
from sqla_queue.jobs.refusals import RefusedRows
from sqla_queue.schema import columns_of
from sqla_queue.worker import pacing, releaser
from tests.support.app import Job
from tests.support.maintaining import count, maintain, open_transaction
from tests.support.waiting import wait_until


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(app, seen):
    @app.jobs.task(max_attempts=1)
    def note(name: str = "") -> str:
        seen.append(name)
        assert name != "fails once" or seen.count(name) > 1
        return name

    return note


@pytest.fixture(autouse=True)
def snapshots_age_quickly(monkeypatch):
    monkeypatch.setattr(bookmarks, "OLD_AFTER", 10)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(signal_reader, "BATCH", 2)
    monkeypatch.setattr(columns_of(Job), "statements", {})


def hold(app, session, how, job):
    if how == "cancel":
        app.jobs.cancel(session, job)
    else:
        session.execute(text(how), {"id": job})


LOCK = "SELECT FROM jobs WHERE id = :id FOR UPDATE"


@pytest.mark.parametrize(
    ("how", "commits"), [("cancel", True), ("cancel", False), (LOCK, True)], ids=str
)
def test_locked_waiting_jobs_delay_only_their_own_line(app, note, seen, how, commits):
    head, _ = (app.enqueue(note.using(serial="held"), name) for name in ("head", "behind"))
    parent = app.enqueue(note, "parent")
    child, _ = (app.enqueue(note.using(after=parent), name) for name in ("child", "sibling"))
    app.enqueue_many(note.using(serial="other"), [{"name": "other"}] * 2)
    with app.Session() as session:
        for job in (head, child):
            hold(app, session, how, job)
        with app.jobs.worker():
            wait_until(lambda: app.counts().get("done") == 4)
            assert sorted(seen) == ["other", "other", "parent", "sibling"]
            session.commit() if commits else session.rollback()
            wait_until(lambda: not count(app, "jobs") and not count(app, "jobs_signals"))
    survivors = [] if how == "cancel" and commits else ["head"]
    assert [name for name in seen if name in ("head", "behind")] == [*survivors, "behind"]
    assert seen.count("child") == len(survivors)


def test_rollback_is_noticed_without_a_poll_or_a_notification(app, note, seen, monkeypatch):
    monkeypatch.setattr(pacing, "FIRST_POLL", 3600)
    monkeypatch.setattr(pacing, "LAST_POLL", 3600)
    monkeypatch.setattr(releaser, "_BRIEF_LOCK", 0)
    held = app.enqueue(note.using(serial="k"), "held")
    with app.Session() as session:
        hold(app, session, LOCK, held)
        with app.jobs.worker():
            # Each try writes nothing, so this waits for a few of them by the worker's own record.
            tries = []
            retry = releaser.Releaser._retry
            monkeypatch.setattr(
                releaser.Releaser, "_retry", lambda *a: tries.append(1) or retry(*a)
            )
            wait_until(lambda: len(tries) > 5, 20)
            session.rollback()
            wait_until(lambda: seen, 20)


def test_burst_gets_past_batches_of_locked_jobs_and_ends(app, note, seen, small_batches):
    parent = app.enqueue(note.using(delay=3600))
    held = [parent, *(app.enqueue(note.using(serial=key), "held") for key in range(5))]
    app.enqueue(note.using(after=parent))
    app.enqueue(note.using(serial="free"), "free")
    with app.Session() as session:
        for job in held:
            hold(app, session, LOCK, job)
        app.work()
        assert seen == ["free"]
    app.work()
    assert seen == ["free", *["held"] * 5]


def test_open_claim_that_released_a_job_delays_no_other_key(app, note, seen):
    with app.engine.connect() as late:
        late.execute(
            text(
                "INSERT INTO jobs (task, payload, serial_key, status) "
                "VALUES ('note', jsonb_build_object('name', 'late'), 'k', 'waiting')"
            )
        )
        late.execute(text("INSERT INTO jobs_signals (serial_key) VALUES ('k')"))
        app.enqueue(note.using(serial="k"), "claimed")
        with app.Session() as session:
            (claimed,) = session.claim(Job)
            late.commit()
            app.enqueue(note.using(after=app.enqueue(note.using(serial="other"), "other")), "child")
            with app.jobs.worker():
                wait_until(lambda: app.counts().get("done") == 2)
                assert seen == ["other", "child"]
                session.complete(claimed)
                session.commit()
                wait_until(lambda: "late" in seen)


CHECK = "ALTER TABLE jobs ADD CONSTRAINT veto CHECK (payload->>'name' <> 'bad') NOT VALID"
TRIGGER = """
CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS
$$ BEGIN RAISE insufficient_privilege USING MESSAGE = 'a veto'; END $$;
CREATE CONSTRAINT TRIGGER veto AFTER UPDATE ON jobs INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.payload->>'name' = 'bad') EXECUTE FUNCTION veto()"""


@pytest.mark.parametrize(
    ("veto", "lift"),
    [(CHECK, "ALTER TABLE jobs DROP CONSTRAINT veto"), (TRIGGER, "DROP TRIGGER veto ON jobs")],
    ids=["check", "deferred trigger"],
)
def test_refused_waiting_jobs_are_reported_once_and_go_on_later(
    app, note, seen, caplog, veto, lift
):
    parent = app.enqueue(note, "good")
    bad = [app.enqueue(note.using(**how), "bad") for how in ({"serial": "k"}, {"after": parent})]
    app.enqueue(note.using(serial="k"), "behind")
    for key in range(5):
        app.enqueue(note.using(serial=key), "good")
        app.enqueue(note.using(after=parent), "good")
    app.sql(veto)
    app.work()
    assert seen == ["good"] * 11
    app.sql("DELETE FROM jobs_history")
    caplog.clear()
    with app.jobs.worker(lease=1):
        wait_until(lambda: "veto" in str(app.sql("SELECT data->'refusals' FROM jobs_registry")))
        app.enqueue(note.using(serial="k"), "behind")
        app.enqueue(note.using(serial=0), "good")
        wait_until(lambda: len(seen) == 12)
        app.sql(lift)
        wait_until(lambda: not count(app, "jobs"))
    assert sorted(seen[12:]) == ["bad", "bad", "behind", "behind"]
    errors = [each for each in caplog.records if each.levelno >= logging.ERROR]
    assert sorted(each.job_id for each in errors) == bad
    assert all("veto" in each.getMessage() for each in errors)


def test_claim_gets_past_a_refused_waiting_job(app, note):
    _, good = (app.enqueue(note.using(serial=name), name) for name in ("bad", "good"))
    app.sql(CHECK)
    with app.Session.begin() as session:
        assert [job.id for job in session.claim(Job, limit=5)] == [good]


def test_large_result_is_stored_once_and_outlives_history(app):
    @app.jobs.task
    def produce() -> list[int]:
        return list(range(20_000))

    @app.jobs.task(queue="later")
    def consume(ctx: Context) -> int:
        return sum(map(sum, ctx.parent_results().values()))

    children = app.enqueue_many(consume.using(after=app.enqueue(produce)), [{}] * 40)
    app.work(queues="default")
    (one,) = app.sql("SELECT pg_column_size(result) FROM jobs_history")
    sizes = "SELECT pg_table_size('jobs_dependencies') + pg_table_size('jobs_registry')"
    assert app.sql(sizes)[0] < 5 * one
    app.sql("DELETE FROM jobs_history")
    maintain(app.jobs)
    app.work()
    assert {app.get(child).result for child in children} == {sum(range(20_000))}
    maintain(app.jobs)
    assert app.sql("SELECT name FROM jobs_registry WHERE kind = 'result'") == []


def test_result_is_copied_while_a_worker_that_needs_copies_is_alive(app, note):
    app.sql("INSERT INTO jobs_registry VALUES ('worker', 'old', '{}', now() + interval '1 hour')")
    large = str(list(range(2_000)))
    app.enqueue(note.using(after=app.enqueue(note, large), queue="later"))
    app.work(queues="default")
    assert app.sql("SELECT result FROM jobs_dependencies") == [large]


def entries_read(app):
    """In the indexes that releasing reads, once the worker's connections have reported."""
    others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND "
    wait_until(lambda: not app.sql(others + "application_name LIKE 'sqla_queue%'"))
    deleted = "SELECT n_tup_del FROM pg_stat_user_tables WHERE relname = 'jobs'"
    wait_until(lambda: app.sql(deleted) == [count(app, "jobs_history")])
    ours = "indexrelname ~ '^jobs_(serial|signals|dependencies)'"
    return app.sql(f"SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE {ours}")[0]


@pytest.mark.parametrize("arrival", ["backlog", "one by one", "chain of parents"])
def test_releasing_behind_an_old_snapshot_does_not_walk_finished_jobs(app, arrival):
    jobs = 300

    @app.jobs.task
    def step(ctx: Context, left: int = 0):
        if left:
            how = {"serial": "k"} if arrival == "one by one" else {"after": ctx.job_id}
            ctx.session.enqueue(step.using(**how), left - 1)

    if arrival == "backlog":
        app.enqueue_many(step.using(serial="k"), [{}] * jobs)
    else:
        app.enqueue(step, jobs - 1)
    # The transaction has written, so it stays among those whose signals may yet commit.
    with open_transaction(app.engine, "SELECT pg_current_xact_id()"):
        app.work()
    assert count(app, "jobs_history") == jobs
    assert entries_read(app) / jobs < 100


@contextmanager
def past_a_bookmark(app, note):
    """Run enough jobs of key "k" to bookmark it, after whatever the caller has put in its line."""
    app.enqueue_many(note.using(serial="k"), [{}] * (bookmarks.EVERY + 1))
    with open_transaction(app.engine):
        app.work()
    assert count(app, "jobs_signals WHERE bookmarked_at IS NOT NULL") == 1
    # A signal for the key now comes a whole batch before that of the job below the bookmark.
    app.enqueue(note.using(serial="k"), "last")
    app.enqueue(note.using(serial="other"))
    yield
    app.work()


def test_retried_job_below_the_bookmark_goes_first(app, note, seen, small_batches):
    dead = app.enqueue(note.using(serial="k"), "fails once")
    with past_a_bookmark(app, note), app.Session.begin() as session:
        app.jobs.retry(session, dead)
    assert list(filter(None, seen)) == ["fails once", "fails once", "last"]


def test_late_commit_below_the_bookmark_goes_first(app, note, seen):
    with app.Session() as late:
        late.enqueue(note.using(serial="k"), "late")
        late.flush()
        with past_a_bookmark(app, note):
            late.commit()
    assert list(filter(None, seen)) == ["late", "last"]
    app.sql("UPDATE jobs_signals SET bookmarked_at = now() - interval '1 day'")
    maintain(app.jobs)
    assert count(app, "jobs_signals") == 0


def test_signal_that_commits_behind_the_workers_position_is_read(app, note, seen, monkeypatch):
    monkeypatch.setattr("sqla_queue.maintenance.live_table.send_missed_signals", lambda _: False)
    with app.jobs.worker(), app.Session() as late:
        late.enqueue(note.using(serial="late"), "late")
        late.flush()
        app.enqueue_many(note.using(serial="k"), [{}] * 3)
        wait_until(lambda: len(seen) == 3)
        late.commit()
        wait_until(lambda: "late" in seen)


def test_children_are_told_in_parts_that_get_past_locked_ones(app, note, seen, small_batches):
    parent = app.enqueue(note, "parent")
    held = app.enqueue_many(note.using(after=parent), [{"name": "held"}] * 5)
    app.enqueue_many(note.using(after=parent), [{"name": "free"}] * 20)
    with app.Session() as session:
        for job in held:
            hold(app, session, LOCK, job)
        app.work()
        assert seen == ["parent", *["free"] * 20]
    # Each part has a transaction of its own, and so a due time of its own.
    parts = "SELECT count(DISTINCT run_at) FROM jobs_history WHERE payload->>'name' = 'free'"
    assert 1 < app.sql(parts)[0] < 6
    app.work()
    assert (seen.count("held"), count(app, "jobs_signals")) == (5, 0)


def test_parts_keep_growing_between_tries_of_other_signals(app, note, small_batches):
    parent = app.enqueue(note, "parent")
    held = app.enqueue_many(note.using(after=parent), [{"name": "held"}] * 5)
    free = app.enqueue(note.using(after=parent), "free")
    with app.Session.begin() as session:
        app.jobs.cancel(session, parent)
    c, position, memory = columns_of(Job), signal_reader.Position(), release.Memory()
    refusals = RefusedRows(c).release
    with app.Session() as session:
        for job in held:
            hold(app, session, LOCK, job)
        for again in [None, [-1]] * 10:
            batch = release.release_batch(app.engine.begin, c, position, refusals, memory, again)
            position = batch.position
    assert app.get(free).status == "dead"


@pytest.mark.parametrize("fails", [False, True], ids=["works", "fails"])
def test_keys_keep_their_order_while_the_completer_releases(app, monkeypatch, fails):
    monkeypatch.setattr(releaser, "_BUSY_FOR", 3600)
    threads, runs, run = set(), defaultdict(list), releaser.Releaser._run

    def spy(*arguments):
        threads.add(name := threading.current_thread().name.split()[-1])
        if fails and name == "completer":
            raise ConnectionError
        return run(*arguments)

    monkeypatch.setattr(releaser.Releaser, "_run", spy)

    @app.jobs.task
    def step(key: int, number: int):
        runs[key].append(number)

    with app.Session.begin() as session:
        for key in range(40):
            calls = [{"key": key, "number": number} for number in range(5)]
            session.enqueue_many(step.using(serial=key), calls)
    app.work(concurrency=4)
    assert runs == {key: list(range(5)) for key in range(40)}
    assert threads == {"claimer", "completer"}


def test_claims_go_on_while_many_children_are_told(app, note, seen, monkeypatch):
    monkeypatch.setattr(releaser, "_BUSY_FOR", 3600)
    monkeypatch.setattr(signal_reader, "BATCH", 30)
    monkeypatch.setattr(columns_of(Job), "statements", {})
    parts, update = [], dependencies.update_children

    def once_the_first_part_has_run(*arguments):
        if parts:
            wait_until(lambda: seen.count("child") >= 30)
        parts.append(len(arguments[-1]))
        return update(*arguments)

    monkeypatch.setattr(dependencies, "update_children", once_the_first_part_has_run)
    app.enqueue_many(note.using(after=app.enqueue(note)), [{"name": "child"}] * 80)
    app.work(concurrency=2)
    assert (parts, seen.count("child")) == ([30, 50], 80)
