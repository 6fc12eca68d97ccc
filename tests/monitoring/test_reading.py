"""Finding, counting and charting jobs."""

from datetime import timedelta

import pytest

from sqla_queue import Abort, ArgumentError
from sqla_queue.queries import activity, counts, depths, listing, sampling
from sqla_queue.queries.depths import QueueDepth
from tests.support.app import Email


@pytest.fixture
def session(app):
    with app.Session() as session:
        yield session


@pytest.fixture
def small_limits(monkeypatch):
    """Thousands of jobs stand in for millions."""
    monkeypatch.setattr(depths, "EXACT_UP_TO", 1_000)
    monkeypatch.setattr(counts, "READ_WHOLE_UP_TO", 1_000)
    monkeypatch.setattr(activity, "READ_WHOLE_UP_TO", 1_000)
    monkeypatch.setattr(activity, "BLOCKS_READ", 50)
    monkeypatch.setattr(activity, "_PROBES", 50)
    monkeypatch.setattr(sampling, "SAMPLED_BLOCKS", 50)
    monkeypatch.setattr(listing, "SEARCHED", 100)


def add(app, count, table="jobs", **columns):
    """Insert rows. The values are SQL, in which `n` counts from 1."""
    columns = {"task": "'work'"} | columns if table.startswith("jobs") else columns
    app.sql(
        f"INSERT INTO {table} ({', '.join(columns)}) "
        f"SELECT {', '.join(columns.values())} FROM generate_series(1, {count}) AS n"
    )


def add_done(app, count, seconds_ago="n"):
    at = f"now() - ({seconds_ago}) * interval '1 second'"
    times = {"finished_at": at, "started_at": f"{at} - interval '2s'"}
    times["run_at"] = f"{at} - interval '5s'"
    add(app, count, "jobs_history", id="-n", queue="'default'", status="'done'", **times)


def ids(page):
    return [job.id for job in page]


def every_page(queue, session, **wanted):
    pages = [queue.find(session, **wanted)]
    while pages[-1].next_cursor:
        pages.append(queue.find(session, cursor=pages[-1].next_cursor, **wanted))
    return pages


@pytest.fixture
def worked(app):
    """Jobs 1 to 6, of tenants 1 and 0 in turn. 3 and 6 are dead, the others done."""

    @app.jobs.task
    def charge(number: int):
        if number % 3 == 0:
            raise Abort(f"Card {number} of user{number}@example.com is 100% declined")

    for number in range(1, 7):
        app.enqueue(charge.using(columns={"tenant_id": number % 2}), number)
    app.work()
    return charge


def test_pages_run_through_live_jobs_and_history_together(app, session, worked):
    pages = every_page(app.jobs, session, limit=4)
    assert [ids(page) for page in pages] == [[6, 5, 4, 3], [2, 1]]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"status": " Dead "}, [6, 3]),
        ({"status": "done", "columns": {"tenant_id": " 1"}}, [5, 1]),
        ({"columns": {"TENANT_ID": 0}, "task": "charge", "queue": "default"}, [6, 4, 2]),
        ({"columns": {"tenant_id": None}}, []),
        ({"error": "card 3 "}, [3]),
        ({"error": "%%"}, []),
        ({"task": "'; DROP TABLE jobs; --"}, []),
    ],
)
def test_filters(app, session, worked, wanted, expected):
    assert ids(app.jobs.find(session, **wanted)) == expected


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"status": "stuck"}, "A status is one of"),
        ({"columns": {"tenant": "1"}}, "Its own are: tenant_id"),
        ({"columns": {"tenant_id": "seven"}}, "takes a whole number"),
        ({"columns": {"tenant_id": "9" * 12}}, "out of range"),
        ({"task": "a\0"}, "cannot store"),
        ({"cursor": "x"}, "takes a whole number"),
    ],
)
def test_a_bad_filter_is_explained(app, session, wanted, message):
    with pytest.raises(ArgumentError, match=message):
        app.jobs.find(session, **wanted)


def test_a_long_search_stops_and_can_be_continued(app, session, small_limits):
    add(app, 350, tenant_id="CASE WHEN n IN (7, 251, 250) THEN 1 END")
    pages = every_page(app.jobs, session, columns={"tenant_id": "1"})
    assert [ids(page) for page in pages] == [[251], [250], [], [7]]
    assert [page.is_cut_short for page in pages] == [True, True, True, False]


def test_a_few_dead_jobs_are_found_at_once_behind_many_others(app, session, small_limits):
    add(app, 500, status="CASE WHEN n < 3 THEN 'dead' ELSE 'pending' END")
    page = app.jobs.find(session, status="dead")
    assert (ids(page), page.next_cursor) == ([2, 1], None)


def test_depths_tell_every_state_apart(app, session):
    @app.jobs.task(queue="mail")
    def send(): ...

    with app.Session.begin() as writer:
        first = writer.enqueue(send.using(serial="a", delay=60))
        writer.enqueue(send.using(serial="a", after=[first]))
        writer.enqueue(send.using(after=[first]))
        app.jobs.pause(writer, "idle")
    app.work()
    add(app, 2, run_at="now() - n * interval '1 hour'")
    add(app, 1, status="'dead'")
    add(app, 3, status="'processing'", lease_expires_at="now()")
    default, idle, mail = app.jobs.depths(session)
    assert (default.due, default.dead, default.processing) == (2, 1, 3)
    assert default.lag == pytest.approx(7200, abs=120)
    assert idle == QueueDepth("idle", is_paused=True)
    assert mail == QueueDepth("mail", scheduled=1, waiting=2)
    assert ids(app.jobs.find(session, status="scheduled")) == [first.id]
    assert app.jobs.counts(session, "mail")["waiting"] == 2


def test_large_numbers_are_estimated_and_small_ones_still_counted(app, session, small_limits):
    add(app, 20_000, queue="'bulk'", run_at="now() + interval '1 day'")
    add(app, 3, queue="'bulk'", run_at="now() - interval '1 hour'")
    add(app, 2, queue="'mail'")
    add(app, 5_000, status="'dead'", queue="'bulk'")
    add_done(app, 20_000)
    bulk, mail = app.jobs.depths(session)
    assert (bulk.due, bulk.estimated) == (3, {"scheduled", "dead"})
    assert bulk.lag == pytest.approx(3600, abs=120)
    assert (mail.due, mail.estimated) == (2, {"dead"})  # a sample cannot tell that it has none
    estimate, exact = app.jobs.counts(session), app.jobs.counts(session, exact=True)
    assert (exact["pending"], exact["dead"], exact["done"]) == (20_005, 5_000, 20_000)
    assert estimate == pytest.approx(exact, rel=0.15)
    assert (estimate.estimated, exact.estimated) == (
        {"pending", "dead", "done", "cancelled"},
        set(),
    )


def test_dead_letters_with_one_cause_form_a_group_that_can_be_retried(app, session, worked):
    add(app, 1, status="'dead'", finished_at="now()", last_error="'KeyError: x'")
    declined, other = app.jobs.dead_letters(session)
    assert (declined.error_pattern, declined.count) == ("Abort: Card # of # is #% declined", 2)
    assert (other.task, other.example_id, other.example_error) == ("work", 7, "KeyError: x")
    assert app.jobs.retry(session, where=app.jobs.matching(**declined.filter)) == 2
    assert app.jobs.dead_letters(session) == [other]


def test_dependencies_go_both_ways(app, session, worked):
    middle = app.enqueue(worked.using(after=[1, 3]), 1)
    last = app.enqueue(worked.using(after=[middle]), 1)
    found = app.jobs.dependencies(session, middle)
    assert [(job.id, job.status) for job in found.parents] == [(3, "dead"), (1, "done")]
    assert [(job.id, job.task) for job in found.children] == [(last, "charge")]
    assert app.jobs.dependencies(session, middle, limit=1).has_more


def test_activity_puts_each_event_in_its_bucket(app, session, worked):
    add_done(app, 3, seconds_ago="5400")
    chart = app.jobs.activity(session, timedelta(hours=3), buckets=3)
    assert [(b.done, b.dead, b.failed) for b in chart.buckets] == [(0, 0, 0), (3, 0, 0), (4, 2, 2)]
    assert (chart.buckets[1].mean_wait, chart.buckets[1].mean_duration) == (3, 2)
    assert not chart.is_estimate
    assert app.jobs.activity(session, buckets=1, task="other").buckets[0].done == 0


def test_activity_finds_the_recent_part_of_a_large_history(app, session, small_limits):
    add_done(app, 40_000, seconds_ago="40000 - n")
    chart = app.jobs.activity(session, 8_000, buckets=4)
    assert chart.is_estimate
    assert [bucket.done for bucket in chart.buckets] == pytest.approx([2_000] * 4, rel=0.2)


def test_schedules_show_before_and_after_a_worker_has_seen_them(app, session):
    @app.jobs.task(cron="0 3 * * *", timezone="Europe/Berlin")
    def nightly(): ...

    [before] = app.jobs.schedules(session)
    assert (before.cron, before.timezone, before.checked_at) == ("0 3 * * *", "Europe/Berlin", None)
    assert timedelta(hours=23) <= before.next_tick - before.last_tick <= timedelta(hours=25)
    app.work()
    assert not app.jobs.schedules(session)[0].is_overdue
    app.sql("""UPDATE jobs_registry SET data = data || '{"checked_at": "2020-01-01T00:00Z"}'""")
    assert app.jobs.schedules(session)[0].is_overdue


def test_rows_are_read_like_jobs(app, session):
    @app.emails.handler
    def deliver(email: Email):
        if email.region == "us":
            raise Abort("No route")

    with app.Session.begin() as writer:
        writer.add(Email(id=1))
        writer.enqueue(Email(id=2))
        writer.enqueue(Email(id=3, region="us"))
        writer.enqueue(Email(id=4), delay=60)
    app.emails.worker(burst=True).run()
    emails = app.emails
    assert [ids(page) for page in every_page(emails, session, limit=2)] == [[4, 3], [2]]
    assert ids(emails.find(session, status="done", columns={"status": "draft"})) == [2]
    assert emails.depths(session) == [QueueDepth("default", scheduled=1, dead=1)]
    assert emails.counts(session)["done"] == 1
    assert [(g.task, g.example_id) for g in emails.dead_letters(session)] == [("Email", 3)]
    [bucket] = emails.activity(session, buckets=1).buckets
    assert (bucket.done, bucket.dead, bucket.failed) == (1, 1, 1)


def test_many_rows_are_estimated(app, session, small_limits):
    status = "CASE WHEN n % 2 = 0 THEN 'done' ELSE 'pending' END"
    columns = {"region": "'eu'", "status": "'draft'", "queue_run_at": "now()"}
    add(app, 20_000, "emails", queue_status=status, **columns)
    totals = app.emails.counts(session)
    assert (totals["pending"], totals["done"]) == pytest.approx((10_000, 10_000), rel=0.15)


async def test_reads_are_awaited_on_an_async_session(app, async_app, worked):
    async with async_app.Session() as session:
        jobs = async_app.jobs
        assert ids(await jobs.find(session, status="dead")) == [6, 3]
        assert (await jobs.overview(session)).counts["done"] == 4
        assert (await jobs.activity(session, buckets=1)).buckets[0].failed == 2
        assert len(await jobs.dead_letters(session)) == 1
