"""`expires=`: a job that has not started in time is cancelled, and never runs."""

from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select

from sqla_queue import ArgumentError, JobFailed, Snooze
from sqla_queue.testing import drain
from sqla_queue.worker.consumer import Consumer
from tests.support.app import Email, Job
from tests.support.waiting import wait_until

AGE = "UPDATE jobs SET enqueued_at = (SELECT enqueued_at - interval '100 seconds')"
BY_SQL = """INSERT INTO jobs (task, payload) VALUES ('note', '{"number": 0}')"""
REASON = "Expired: it had not started 60 seconds after it was enqueued"


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    return app.jobs.task(name="note", expires=60)(lambda number: ran.append(number))


def test_late_jobs_never_run_even_before_anybody_has_cancelled_them(app, note, ran, monkeypatch):
    monkeypatch.setattr("sqla_queue.worker.expirer.Expirer.__call__", lambda *_: 3600)
    plain = app.jobs.task(name="plain")(lambda number: ran.append(number))
    app.sql(BY_SQL)
    app.enqueue(note, 1)
    app.enqueue_many(plain.using(expires=timedelta(minutes=1)), [{"number": 2}])
    app.enqueue(note.using(expires=3600), 3)
    app.enqueue(note.using(expires=None), 4)
    app.enqueue(plain, 5)
    app.sql(AGE)
    app.enqueue(note, 6)
    app.work(concurrency=1)
    assert ran == [3, 4, 5, 6]
    late = [app.get(n) for n in (1, 2, 3)]
    assert {(j.status, j.last_error, j.attempts, j.started_at) for j in late} == {
        ("cancelled", REASON, 0, None)
    }
    with app.Session() as session, pytest.raises(JobFailed, match="Expired"):
        app.jobs.wait(session, 1)


def test_jobs_expire_in_a_paused_queue_and_in_one_that_nobody_works(app, note, monkeypatch):
    monkeypatch.setattr("sqla_queue.jobs.expiry.BATCH", 2)
    monkeypatch.setattr("sqla_queue.worker.expirer._EVERY", 0.01)
    with app.Session.begin() as session:
        app.jobs.pause(session, "default")
    app.enqueue_many(note.using(expires=None), [{"number": 0}] * 5)
    app.enqueue_many(note.using(queue="other"), [{"number": 0}] * 3)
    app.sql("INSERT INTO jobs (task, expires_after) VALUES ('unknown', '1 minute')")
    app.sql(BY_SQL)
    with app.jobs.worker(queues=["default"]):
        app.sql(AGE)
        wait_until(lambda: app.counts() == {"pending": 5, "cancelled": 5})


def test_others_see_an_ordinary_cancellation(app, note, ran):
    parent = app.enqueue(note, 1)
    child = app.enqueue(note.using(after=parent, expires=None), 2)
    app.enqueue(note.using(serial="k"), 3)
    app.enqueue(note.using(serial="k", expires=None), 4)
    holder = app.enqueue(note.using(unique="u"), 5)
    debounced = app.enqueue(note.using(unique="d", debounce=0), 6)
    app.sql(AGE)
    # No worker has been there to cancel these two, and they must not take new requests with them.
    assert app.enqueue(note.using(unique="u", expires=None), 7) != holder
    assert app.enqueue(note.using(unique="d", debounce=0), 8) == debounced
    app.work()
    assert sorted(ran) == [4, 7, 8]
    assert app.get(child).last_error == f"Its parent, job {parent}, is cancelled"
    assert app.counts() == {"done": 3, "cancelled": 3, "dead": 1}


@pytest.fixture
def by_name(app):
    """The task as a producer without its code has it. Use it before the task is defined."""
    return app.jobs.named("note")


@pytest.mark.parametrize("frees_key", [False, True])
def test_debounce_by_name_keeps_its_last_request(app, by_name, ran, request, frees_key):
    debounced = by_name.using(unique="d", debounce=0, debounce_max=10)
    first = app.enqueue(debounced, number=1)
    app.sql(AGE + ", run_at = (SELECT run_at - interval '100 seconds')")
    if frees_key:  # an overdue job loses its key only while there is a worker
        app.sql("INSERT INTO jobs_registry VALUES ('worker', 'other', '{}', now())")
    assert app.enqueue(debounced, number=2) == first
    assert app.sql("SELECT unique_key IS NULL FROM jobs") == [frees_key]
    app.sql("DELETE FROM jobs_registry WHERE name = 'other'")
    request.getfixturevalue("note")
    app.work()
    assert ran == [2]


def test_old_job_by_name_takes_no_fresh_duplicate_with_it(app, by_name, ran, request):
    app.enqueue(by_name.using(unique=True), number=1)
    app.sql(AGE)
    app.enqueue(by_name.using(unique=True), number=1)
    request.getfixturevalue("note")
    app.work()
    assert ran == [1]


def test_unique_job_by_name_expires_once_a_worker_has_found_it_due(app, by_name, request):
    with app.Session.begin() as session:
        app.jobs.pause(session, "default")
    due = app.enqueue(by_name.using(unique="u"), number=1)
    app.enqueue(by_name.using(unique="d", debounce=3600), number=2)
    request.getfixturevalue("note")
    app.work()
    app.sql(AGE)
    app.work()
    assert (app.get(due).status, app.counts()) == ("cancelled", {"cancelled": 1, "pending": 1})


def test_retry_runs_a_child_that_died_unstarted_however_late(app, by_name, ran, request):
    @app.jobs.task(max_attempts=1)
    def fails_once():
        ran.append("parent")
        if len(ran) == 1:
            raise OSError

    parent = app.enqueue(fails_once)
    app.enqueue(by_name.using(after=parent), number=1)
    app.enqueue(request.getfixturevalue("note").using(after=parent), 2)
    app.work()
    app.sql(AGE)
    with app.Session.begin() as session:
        assert app.jobs.retry(session, where=Job.status == "dead") == 3
    app.work()
    assert sorted(ran[2:]) == [1, 2]


def test_drain_lets_jobs_expire_but_not_those_that_have_started(app, note, ran):
    @app.jobs.task(expires=60, backoff=100)
    def again(ctx):
        ran.append(ctx.attempt)
        if len(ran) < 4:
            raise Snooze(100) if ctx.attempt == 2 else OSError

    with app.Session.begin() as session:
        session.enqueue(again)
        session.enqueue(note.using(delay=50), "early")
        late = session.enqueue(note.using(delay=70), "late")
        drain(session, app.jobs, advance=1000, raise_errors=False)
    assert ran == [1, "early", 2, 2]
    assert app.get(late.id).last_error == REASON


def test_claim_api_passes_over_late_jobs(app, note):
    app.enqueue(note, 1)
    app.sql(AGE)
    fresh = app.enqueue(note, 2)
    with app.Session.begin() as session:
        assert [job.id for job in session.claim(Job, limit=2)] == [fresh]
        assert session.claim(Job) == []
    assert app.get(1).status == "cancelled"


def test_rows_expire_afresh_each_time_that_they_are_enqueued(app, ran, monkeypatch):
    monkeypatch.setattr("sqla_queue.jobs.expiry.BATCH", 1)
    monkeypatch.setattr("sqla_queue.worker.expirer._EVERY", 0.01)
    app.emails.handler(expires=60)(lambda email: ran.append(email.id))
    with app.Session.begin() as session:
        session.enqueue(Email())
        drain(session, app.emails)
        session.add(Email())
        for email in session.scalars(select(Email)).all():
            session.enqueue(email)
    app.sql("UPDATE emails SET queue_enqueued_at = now() - interval '100 seconds'")
    with app.emails.worker():
        wait_until(lambda: app.sql("SELECT queue_status FROM emails") == ["cancelled"] * 2)
    assert (ran, app.sql("SELECT queue_last_error FROM emails")) == ([1], [REASON] * 2)


def test_a_tick_expires_counting_from_its_own_time(app, ran):
    """The tick was missed half a day ago, while no worker ran."""
    noon = (datetime.now(UTC) - timedelta(hours=12)).hour
    for name, expires in (("stale", 60), ("fresh", timedelta(days=1))):
        app.jobs.task(name=name, cron=f"0 {noon} * * *", expires=expires)(
            lambda ctx: ran.append(ctx.task)
        )
    app.work()
    since = (datetime.now(UTC) - timedelta(days=3)).isoformat()
    app.sql(
        "UPDATE jobs_registry SET data = data || jsonb_build_object('checked_at', :at || '')"
        " WHERE kind = 'schedule'",
        at=since,
    )
    app.work()
    assert (ran, app.counts()) == (["fresh"], {"done": 1, "cancelled": 1})


def test_missed_tick_of_a_unique_task_takes_no_later_one_with_it(app, note, ran):
    with app.Session.begin() as session:
        task = note.using(unique=True, expires=45)
        app.jobs.schedule(session, "often", task, every=3, arguments={"number": 1})
    app.sql("UPDATE jobs_schedules SET next_tick = now() - interval '1 minute', due_at = now()")
    app.work()
    assert ran
    assert "cancelled" not in app.counts()


def test_job_whose_cancellation_is_refused_is_dead_and_holds_up_no_other(app, note):
    app.sql("ALTER TABLE jobs_history ADD CHECK (id <> 2)")
    app.enqueue_many(note, [{"number": 0}] * 3)
    app.sql(AGE)
    app.work()
    assert app.counts() == {"cancelled": 2, "dead": 1}
    assert "refused its cancellation on expiring" in app.get(2).last_error


def test_bad_times_name_the_fix(app, note):
    mistakes = {
        "more than zero": lambda: note.using(expires=0),
        "a timedelta or a number of seconds": lambda: note.using(expires=datetime.now(UTC)),
        "expires must be": lambda: app.jobs.task(name="x", expires=-1)(lambda: None),
        "would always expire": lambda: note.using(unique=True, debounce=60),
        "Use expires=": lambda: app.jobs.task(name="x", max_age=5000)(lambda: None),
    }
    for fix, mistake in mistakes.items():
        with pytest.raises(ArgumentError, match=fix):
            mistake()


@pytest.mark.parametrize("has_snoozed", [False, True])
def test_job_that_is_handed_back_unrun_still_expires(app, ran, monkeypatch, has_snoozed):
    @app.jobs.task(expires=60)
    def wait():
        ran.append(None)
        if has_snoozed and len(ran) == 1:
            raise Snooze(3600)

    def stop_during_the_claim(consumer, slots):
        if jobs := turn(consumer, slots):
            worker.stop()
        return jobs

    job, turn = app.enqueue(wait), Consumer.turn
    if has_snoozed:
        app.work()
        app.sql("UPDATE jobs SET run_at = now()")
    with monkeypatch.context() as patch:
        patch.setattr(Consumer, "turn", stop_during_the_claim)
        (worker := app.jobs.worker()).run()
    assert (app.get(job).status, len(ran)) == ("pending", has_snoozed)
    app.sql(AGE)
    app.work()
    assert app.get(job).status == ("done" if has_snoozed else "cancelled")
