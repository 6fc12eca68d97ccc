"""A renamed task, and the jobs that wait under its old name."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from sqla_queue import ArgumentError, DefinitionError, JobQueue, Limit
from sqla_queue.testing import assert_enqueued, drain
from tests.support.app import Job
from tests.support.waiting import wait_until


@pytest.fixture
def before(app):
    """Defines the task as it was before the rename, in a queue of its own."""
    return lambda **options: JobQueue(Job, app.engine).task(name="old", **options)(lambda n: n)


def renamed(app, function=lambda n: -n, **options):
    return app.jobs.task(name="new", aliases=["older", "old"], **options)(function)


def test_jobs_of_either_name_run_and_are_found(app, before):
    old, task = app.enqueue(before(), 1), renamed(app)
    new = app.enqueue(task, 2)
    with app.Session() as session:
        assert assert_enqueued(session, task, n=1).id == old
        assert app.jobs.ids(session, task="new") == [old, new]
        assert app.jobs.ids(session, task="old") == [old]
        assert app.jobs.cancel(session, where=app.jobs.matching(task="new")) == 2
        session.rollback()
        assert [job.result for job in drain(session, app.jobs)] == [-1, -2]
    app.work()
    with app.Session() as session:
        found = [(job.task, job.result) for job in app.jobs.find(session, task="new")]
        assert sum(each.done for each in app.jobs.activity(session, task="new").buckets) == 2
    assert found == [("new", -2), ("old", -1)]
    assert list(app.jobs.tasks) == ["new"]


def test_unique_key_is_held_under_the_old_name_too(app, before):
    old, task = before(unique="a", debounce=3600), renamed(app)
    job = app.enqueue(old, 1)
    assert app.enqueue(task.using(unique="a", debounce=3600), 2) == job
    assert app.enqueue_many(task.using(unique=lambda n: "ab"[n]), [{"n": 0}, {"n": 1}])[0] == job
    app.work()
    assert (app.get(job).result, app.counts()) == (-2, {"done": 2})


def test_limit_counts_the_jobs_of_all_names(app, before):
    may_end = threading.Event()
    task = renamed(app, lambda n: may_end.wait(60), limit=Limit(running=1))
    plain = app.jobs.task(name="plain", priority=-1)(lambda: None)
    app.enqueue(before(), 1)
    with app.jobs.worker():
        wait_until(lambda: app.counts() == {"processing": 1})
        app.enqueue(task, 2)
        last = app.enqueue(plain)
        wait_until(lambda: app.get(last).status == "done")
        counts = app.counts()
        may_end.set()
        wait_until(lambda: app.counts() == {"done": 3})
    assert counts == {"pending": 1, "processing": 1, "done": 1}


@pytest.mark.parametrize("in_drain", [False, True])
def test_old_jobs_come_in_batches(app, in_drain):
    batches = []
    app.jobs.batch_task(name="new", aliases=["old"])(lambda items: batches.append(items))
    app.sql(
        "INSERT INTO jobs (task, payload) "
        "SELECT 'old', jsonb_build_object('item', n) FROM generate_series(1, 3) n"
    )
    with app.Session() as session:
        drain(session, app.jobs) if in_drain else app.work()
    assert batches == [[1, 2, 3]]


def test_names_that_clash_are_refused(app):
    renamed(app)
    for options in ({"name": "old"}, {"aliases": ["old"]}, {"aliases": ["new"]}):
        with pytest.raises(DefinitionError, match="already"):
            app.jobs.task(**{"name": "other"} | options)(lambda: None)
    for aliases, fix in (("a", r"aliases=\['a'\]"), (["other"], "only former names")):
        with pytest.raises(ArgumentError, match=fix):
            app.jobs.task(name="other", aliases=aliases)(lambda: None)
    with pytest.raises(ArgumentError, match="Use aliases="):
        app.jobs.task(name="other", alias="a")(lambda: None)


def test_dead_hook_serves_the_old_names_too(app, before):
    heard, task = [], renamed(app, lambda n: 1 / 0, max_attempts=1)
    task.on_dead(lambda n: heard.append(n))
    app.enqueue(before(max_attempts=1), 1)
    app.work()
    app.sql("INSERT INTO jobs (task, payload) SELECT 'old.on_dead', payload FROM jobs_history")
    app.work()
    assert app.counts() == {"dead": 1, "done": 2}
    assert heard == [1, 1]


def test_dead_hook_runs_once_while_it_is_recorded_under_both_names(app, before):
    heard, old, task = [], before(max_attempts=1), renamed(app, lambda n: 1 / 0, max_attempts=1)
    old.on_dead(lambda n: None)
    task.on_dead(lambda n: heard.append(n))
    app.enqueue(old, 1)
    app.enqueue(task, 2)
    app.work()
    assert sorted(heard) == [1, 2]


def test_schedule_of_the_old_name_can_be_run_now(app, before):
    renamed(app)
    with app.Session.begin() as session:
        app.jobs.schedule(session, "hourly", before(), every=3600, arguments={"n": 1})
        app.jobs.run_schedule(session, "hourly")
        assert [job.result for job in drain(session, app.jobs)] == [-1]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_cron_task_ticks_once_beside_workers_of_its_old_name(app, order):
    """The tick was missed half a day ago, and workers of both names come to it."""
    cron = f"0 {(datetime.now(UTC) - timedelta(hours=12)).hour} * * *"
    queues = [JobQueue(Job, app.engine), app.jobs]
    queues[0].task(name="old", cron=cron)(lambda: None)
    renamed(app, lambda: None, cron=cron)
    for each in queues:
        each.worker(burst=True).run()
    app.sql(
        "UPDATE jobs_registry SET data = data || jsonb_build_object('checked_at', :at || '')"
        " WHERE kind = 'schedule'",
        at=(datetime.now(UTC) - timedelta(days=1)).isoformat(),
    )
    for index in order:
        queues[index].worker(burst=True).run()
    assert app.counts() == {"done": 1}
