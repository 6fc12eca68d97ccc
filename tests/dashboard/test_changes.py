"""A change reaches the jobs that were chosen, once, and says what it did."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from sqla_queue import Abort
from sqla_queue.dashboard import plans
from tests.dashboard.support import dead_jobs, text_of
from tests.support.tenants import Tenants


@pytest.fixture
def greet(app):
    return app.jobs.task(name="greet", queue="mail")(lambda: None)


def test_what_cannot_be_undone_waits_for_confirmation(app, client, greet):
    [dead] = dead_jobs(app, "no")
    later = app.enqueue(greet.using(delay=3600))
    for change, fields, question in [
        ("discard", {"job": dead}, "Discard 1 job?"),
        ("cancel", {"job": later}, "Cancel 1 job?"),
        ("run-now", {"job": later}, "Run 1 job now?"),
        ("retry", {"matching": "status=dead"}, "Retry 1 matching job?"),
    ]:
        assert question in client.after(client.submit(f"jobs/{change}", **fields))
    assert app.counts() == {"dead": 1, "pending": 1}
    assert "Discarded 1 job. Left 1 job alone" in client.confirm("jobs/discard", job=[dead, later])
    assert "Cancelled 1 job." in client.confirm("jobs/cancel", job=later)
    assert app.counts() == {"cancelled": 1}


def test_a_bulk_change_is_never_wider_than_its_search(app, client):
    dead_jobs(app, "no")
    for matching in ["", "task=fail", "status=dead&tusk=other", "status=dead&column=tenant_id"]:
        assert client.submit("jobs/discard", matching=matching).status_code == 400
    assert client.submit("jobs/discard").status_code == 400
    for matching in ["status=dead&task=", "status=dead&error_pattern=", "status=dead&task=+fail"]:
        assert "Nothing was discarded" in client.confirm("jobs/discard", matching=matching)
    assert app.counts() == {"dead": 1}


def test_jobs_that_die_while_a_confirmation_is_shown_are_spared(app, client):
    older, counted = dead_jobs(app, "no", "no")
    client.submit("jobs/retry", job=older)
    by_search = client.plan("jobs/discard", matching="status=dead")
    by_ticks = client.plan("jobs/discard", job=[older, counted])
    [newer] = dead_jobs(app, "no")
    assert app.counts() == {"dead": 3}
    assert "Discarded 1 job." in client.after(client.submit("jobs/confirm", plan=by_search))
    assert "Nothing was discarded" in client.after(client.submit("jobs/confirm", plan=by_ticks))
    assert app.sql("SELECT id FROM jobs ORDER BY id") == [older, newer]


def test_requests_at_once_to_two_dashboards_make_one_change_and_all_report_it(app, mount):
    retried, *_ = dead_jobs(app, "a", "b", "c")
    clients = [mount(), mount()] * 2

    def answers(path, **fields):
        with ThreadPoolExecutor(len(clients)) as threads:
            return list(threads.map(lambda each: each.after(each.submit(path, **fields)), clients))

    for each in clients:
        each.get("-/icon.svg")
        each.cookies = clients[0].cookies
    assert all("Retried 1 job." in each for each in answers("jobs/retry", job=retried, once="1"))
    plan = clients[0].plan("jobs/discard", matching="status=dead")
    assert all("Discarded 2 jobs." in each for each in answers("jobs/confirm", plan=plan))
    assert "Already done" in clients[1].page("jobs/confirm", plan=plan)


def test_a_confirmation_expires_and_is_then_cleared_away(app, client):
    [job] = dead_jobs(app, "no")
    plan = client.plan("jobs/discard", job=job)
    app.sql("UPDATE jobs_registry SET updated_at = now() - interval '61 minutes'")
    for name in (plan, "", "\0"):
        response = client.submit("jobs/confirm", plan=name)
        assert (response.status_code, "lasts for an hour" in response.text) == (404, True)
    assert app.counts() == {"dead": 1}
    again = client.plan("jobs/discard", job=job)
    assert app.sql("SELECT name FROM jobs_registry WHERE kind = 'receipt'") == [again]


def test_a_change_to_more_than_it_can_take_says_so(app, client, monkeypatch):
    monkeypatch.setattr(plans, "MOST_JOBS", 2)
    dead_jobs(app, "a", "b", "c")
    dead = {"matching": "status=dead"}
    assert "More jobs match than" in client.after(client.submit("jobs/retry", **dead))
    assert "Retried 2 jobs. More jobs match." in client.confirm("jobs/retry", **dead)


def test_only_jobs_that_are_left_behind_are_warned_of(app, client, greet):
    [parent] = dead_jobs(app, "no")
    children = [app.enqueue(greet.using(after=[parent])) for _ in range(2)]
    app.work()
    alone = client.after(client.submit("jobs/discard", job=parent))
    assert "2 other jobs wait for this job, and will never be able to run." in alone
    assert "other job" not in client.after(client.submit("jobs/discard", job=[parent, *children]))


def test_a_time_is_taken_as_people_type_it(app, client, greet):
    job = app.enqueue(greet)

    def reschedule(**fields):
        return client.submit("jobs/confirm", plan=client.plan("jobs/reschedule", job=job), **fields)

    for typed in ["2090-01-31 09:30", " 2090-01-31 09:30:00 utc", "2090-01-31T10:30+01:00"]:
        reschedule(when="now")
        reschedule(when=typed)
        assert app.get(job).run_at == datetime(2090, 1, 31, 9, 30, tzinfo=UTC)
    reschedule(when="In 2 Days", priority=" 5", queue="bulk")
    moved = app.get(job)
    assert ((moved.run_at - moved.enqueued_at) // timedelta(days=1), moved.priority) == (2, 5)
    for fields, words in [
        ({}, "Fill in what to change"),
        ({"when": "soon"}, "neither a delay"),
        ({"priority": "high"}, "whole number"),
        ({"queue": "\0"}, "queue"),
    ]:
        response = reschedule(**fields)
        assert (response.status_code, words in response.text) == (400, True), fields
    assert app.get(job) == moved
    assert moved.queue == "bulk"


def test_resuming_all_twice_leaves_a_pause_by_name(app, client):
    client.submit("jobs/pause", queue="mail")
    client.submit("jobs/pause")
    for _ in range(2):
        assert "but those paused by name: mail" in client.after(client.submit("jobs/resume"))
    assert "Paused all queues" in client.after(client.submit("emails/pause"))
    assert "All queues are paused" not in client.after(client.submit("emails/resume"))


def test_a_change_stays_in_its_schema(url, mount):
    tenants = Tenants(url, "acme", "a/b%20 <c>")

    @tenants.jobs.task
    def fail():
        raise Abort("no")

    assert [tenants.enqueue(name, fail) for name in tenants.names] == [1, 1]
    tenants.work()
    tenants.names.append("missing")
    client = mount(tenants.jobs)
    odd = "jobs@a%252Fb%252520%2520%253Cc%253E"
    assert f'href="/admin/queue/{odd}/">a/b%20 &lt;c&gt;' in client.page("jobs/dead")
    assert "acme 1 schema" in text_of(client.page("jobs/", schema=" ACM"))
    assert client.submit("jobs/retry", job=1).status_code == 400
    assert client.get("jobs@public/").status_code == 400
    assert client.get("jobs@missing/").status_code == 503
    plan = client.plan(f"{odd}/discard", job=1)
    assert client.submit("jobs@acme/confirm", plan=plan).status_code == 404
    assert "Discarded 1 job." in client.after(client.submit(f"{odd}/confirm", plan=plan))
    assert [tenants.counts(name) for name in tenants.names[:2]] == [{"dead": 1}, {}]
    tenants.engine.dispose()
