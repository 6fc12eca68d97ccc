"""Jobs that wait for one which was deleted, or made, behind the library's back."""

import pytest

from sqla_queue.maintenance import missed_signals
from sqla_queue.schema import columns_of
from tests.support.app import Job
from tests.support.maintaining import maintain
from tests.support.waiting import wait_until


@pytest.fixture
def quick(app):
    return app.jobs.task(name="quick")(lambda: None)


def delete_heads_of_lines(app, quick, keys):
    heads = [app.enqueue(quick.using(serial=key, delay=3600)) for key in keys]
    for key in keys:
        app.enqueue(quick.using(serial=key))
    child = app.enqueue(quick.using(after=heads[-1]))
    app.work()  # takes the signals
    app.sql("DELETE FROM jobs WHERE id = ANY(:ids)", ids=heads)
    return child


def test_worker_frees_the_next_in_line_and_tells_the_children(app, quick):
    child = delete_heads_of_lines(app, quick, ["a", "b"])
    with app.jobs.worker():
        wait_until(lambda: app.counts() == {"done": 2, "dead": 1})
    assert "is gone" in app.get(child).last_error


def test_search_goes_on_past_its_first_batch(app, quick, monkeypatch):
    monkeypatch.setattr(missed_signals, "BATCH", 2)
    monkeypatch.setattr(columns_of(Job), "statements", {})
    delete_heads_of_lines(app, quick, "abcde")
    maintain(app.jobs)
    keys = app.sql("SELECT serial_key FROM jobs_signals WHERE serial_key IS NOT NULL ORDER BY 1")
    assert keys == list("abcde")


def test_lines_that_move_are_not_signalled(app, quick):
    head = app.enqueue(quick.using(serial="key", delay=3600))
    app.enqueue(quick.using(serial="key"))
    app.enqueue(quick.using(after=head))
    app.work()
    maintain(app.jobs)
    assert app.sql("SELECT count(*) FROM jobs_signals") == [0]


def test_job_that_was_given_its_serial_key_directly_frees_the_next(app, quick):
    with app.Session.begin() as session:
        session.add(Job(task="quick", serial_key="key"))
    app.enqueue(quick.using(serial="key"))
    with app.Session.begin() as session:
        session.complete(session.claim(Job))
    with app.Session.begin() as session:
        assert len(session.claim(Job)) == 1


def test_search_starts_over_although_new_keys_keep_coming(app, quick):
    sweep = missed_signals.Sweep(columns_of(Job))
    app.enqueue(quick.using(serial="x", delay=3600))
    with app.engine.begin() as connection:
        sweep.step(connection)
    delete_heads_of_lines(app, quick, ["a"])
    app.enqueue(quick.using(serial="y", delay=3600))
    with app.engine.begin() as connection:
        sweep.step(connection)
    assert "a" in app.sql("SELECT serial_key FROM jobs_signals")
