"""Grouping dead jobs by cause, and what a discard leaves of them."""

import random

import pytest
from sqlalchemy import func, insert, select, true, update

from sqla_queue import Abort, ArgumentError
from sqla_queue.jobs import failure_times
from tests.dashboard.support import dead_jobs
from tests.monitoring.error_messages import CAUSES, worded
from tests.support.app import Email, Job


@pytest.fixture
def session(app):
    with app.Session() as session:
        yield session


def die_of(session, errors, tenants=None):
    rows = [
        {"last_error": error, "tenant_id": tenant}
        for error, tenant in zip(errors, tenants or [None] * len(errors), strict=True)
    ]
    dead = insert(Job.__table__).values(task="work", status="dead", finished_at=func.now())
    session.execute(dead, rows)


def test_each_cause_is_one_group_whose_filter_finds_exactly_its_jobs(app, session):
    dice, causes = random.Random(0), [*range(len(CAUSES))] * 25
    die_of(session, [worded(CAUSES[cause], dice) for cause in causes], tenants=causes)
    groups = app.jobs.dead_letters(session, limit=1_000)
    assert [(g.error_pattern, g.count) for g in groups if g.count != 25] == []
    for group in groups:
        found = session.scalars(select(Job.tenant_id).where(app.jobs.matching(**group.filter)))
        assert [len(found := found.all()), len(set(found))] == [25, 1], group.error_pattern


def test_a_number_is_a_status_only_among_statuses(app, session):
    die_of(session, [f"Abort: no order {number}" for number in range(380, 520)])
    die_of(session, ["Abort: Stripe gave 402", "Abort: Stripe gave 404"])
    assert [(g.error_pattern, g.count) for g in app.jobs.dead_letters(session)] == [
        ("Abort: no order #", 140),
        ("Abort: Stripe gave 402", 1),
        ("Abort: Stripe gave 404", 1),
    ]


def test_words_that_may_be_causes_are_not_taken_for_names(app, session):
    words = [f"fa{letter}" for letter in "abcdefghijkl"]
    die_of(session, [f"Abort: {word.title()} failed" for word in words])
    die_of(session, [f"Abort: the bank said {word}" for word in [*words, *["declined"] * 20]])
    die_of(session, [f"Abort: the shop said {word}" for word in words[:10]])
    assert app.jobs.dead_letters(session).groups == 12 + 13 + 10


def test_an_error_that_fits_two_groups_is_in_one(app, session):
    names = [f"Fa{letter}" for letter in "abcdefghijkl"]
    die_of(
        session, {f"Abort: no {a} at {b} now" for x in names for a, b in [(x, "Faa"), ("Faa", x)]}
    )
    groups = app.jobs.dead_letters(session)
    found = [len(app.jobs.ids(session, **group.filter)) for group in groups]
    assert found == [group.count for group in groups] == [12] + [1] * 11


def test_a_renamed_task_has_one_group_for_both_its_names(app, session):
    app.jobs.task(name="labour", aliases=["work"])(lambda: None)
    die_of(session, ["Abort: no", "Abort: no"])
    session.execute(update(Job).where(Job.id == 1).values(task="labour"))
    [group] = app.jobs.dead_letters(session)
    assert (group.task, group.count) == ("labour", 2)
    assert app.jobs.ids(session, **group.filter) == [1, 2]


def test_a_group_shows_what_varies_and_no_password(app, session):
    die_of(session, [f"No cus_{n} in 30s at postgresql://me:hunter{n}@db/shop" for n in (1, 2)])
    [group] = app.jobs.dead_letters(session)
    assert group.error_pattern == "No # in # at #"
    assert [sorted(values) for values in group.varying] == [["cus_1", "cus_2"]]


def test_long_errors_are_not_split_by_the_length_of_their_ids(app, session):
    die_of(session, [f"Order {10**n} failed" + " and so on" * 100 for n in range(8)])
    assert [(g.count, len(g.varying)) for g in app.jobs.dead_letters(session)] == [(8, 1)]


def test_a_password_that_a_cut_splits_is_not_shown(app, session):
    die_of(session, [f"At {n}{'0' * 666} or amqp://me:hunter2-{n}-hunter2@mq" for n in (1, 2)])
    [group] = app.jobs.dead_letters(session)
    assert "hunter" not in f"{group.error_pattern} {group.varying}"


def test_groups_come_in_pages(app, session):
    die_of(session, ["one", "two", "two", None, "", None])
    first, second = (app.jobs.dead_letters(session, limit=2, offset=n) for n in (0, 2))
    assert [group.error_pattern for group in (*first, *second)] == ["", "two", "one"]
    assert (second.groups, second.jobs) == (3, 6)
    with pytest.raises(ArgumentError, match="offset"):
        app.jobs.dead_letters(session, offset=-1)


def failed(queue, session, period=3600, /, **wanted):
    return [each.failed for each in queue.activity(session, period, buckets=2, **wanted).buckets]


def test_discarded_jobs_keep_their_failures_and_nothing_else(app, session):
    dead_jobs(app, "ann@example.com", "b", task="first", queue="mail")
    [old] = dead_jobs(app, "c", task="second")
    app.sql(
        "UPDATE jobs SET errors = errors || jsonb_build_object('at', now() - interval '45 min') "
        f"WHERE id = {old}"
    )
    die_of(session, ["without a list of errors"])
    assert app.jobs.discard(session, where=true()) == 4
    assert failed(app.jobs, session) == [1, 3]
    assert failed(app.jobs, session, 600) == [0, 3]
    assert failed(app.jobs, session, queue="mail") == [0, 2]
    assert failed(app.jobs, session, task="second") == [1, 1]
    assert app.jobs.task_activity(session)["first"].total("failed") == 2
    session.commit()
    assert "ann@" not in str(app.sql("SELECT data FROM jobs_registry"))


def test_many_discards_leave_few_entries(app, session, monkeypatch):
    monkeypatch.setattr(failure_times, "_MOST_ENTRIES", 2)
    for job in dead_jobs(app, *"abcdefg"):
        app.jobs.discard(session, job)
    session.commit()
    assert failed(app.jobs, session) == [0, 7]
    assert app.sql("SELECT count(*) FROM jobs_registry WHERE kind = 'discarded_failures'") <= [2]


def test_a_discarded_row_keeps_its_failures(app, session):
    @app.emails.handler
    def deliver(email: Email):
        raise Abort("No route")

    with app.Session.begin() as writer:
        writer.enqueue(Email(id=1))
    app.emails.worker(burst=True).run()
    assert app.emails.discard(session, 1) == 1
    assert failed(app.emails, session) == [0, 1]
