"""What the pages show, and what their forms do, for each kind of queue."""

import re
import socket
from datetime import UTC, datetime
from html import unescape

import pytest
from fastapi import FastAPI
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import Abort, Context, JobQueue, QueueMixin, RowQueue
from sqla_queue.dashboard import Dashboard
from sqla_queue.dashboard.charts import JOBS, SECONDS, bar_chart
from sqla_queue.monitoring.doctor import diagnose
from sqla_queue.queries import steps
from tests.dashboard.support import PAGES, Client, dead_jobs, served, text_of
from tests.support.app import AsyncApp, Job
from tests.support.presence import report_problem
from tests.support.waiting import wait_until


@pytest.fixture
def greet(app):
    @app.jobs.task(queue="mail")
    def greet(name: str):
        return f"Hello, {name}"

    return greet


def test_the_overview_counts_and_charts(app, client, greet):
    app.enqueue_many(greet, [{"name": "Ada"}] * 3)
    dead_jobs(app, "no", "never")
    app.enqueue(greet, "Alan")
    app.enqueue(greet.using(delay=3600), "Grace")
    text = text_of(client.page(""))
    assert "Due 1 Scheduled 1 Waiting 0 Processing 0 Dead 2 Done 3" in text
    for expected in ("3 done", "2 failed", "5m ago", "no worker 1 1 0 0 0", "no worker is running"):
        assert expected in text
    text = text_of(client.page("jobs/", queue="mail", period="2 Hours"))
    for expected in ("3 done", "0 failed", "2h ago"):
        assert expected in text


def test_jobs_are_found_by_status_task_error_and_own_columns(app, client, greet):
    done = app.enqueue(greet.using(columns={"tenant_id": 7}), "Ada")
    [dead] = dead_jobs(app, "100% Full")
    due = app.enqueue(greet.using(columns={"tenant_id": 7}), "Alan")
    assert client.listed() == [due, dead, done]
    assert client.listed(status=" DONE ", task="", column="tenant_id", value="") == [done]
    assert client.listed(task=" greet ") == client.listed(queue="mail") == [due, done]
    assert client.listed(error="0% full") == [dead]
    assert client.listed(column="tenant_id", value=" 7") == [due, done]
    assert client.listed(column="tenant_id", value="NULL") == [dead]
    assert client.listed(column=["tenant_id", "attempts"], value=["7", "0"]) == [due]


def test_long_lists_have_pages(app, client, greet):
    ids = app.enqueue_many(greet, [{"name": "Ada"}] * 60)[::-1]
    assert client.listed(task="greet") == ids[:50]
    older = re.search(r'rel="next" href="([^"]+)"', client.page("jobs/jobs", task="greet"))[1]
    assert client.listed(client.base_url.join(unescape(older))) == ids[50:]


def test_bad_input_is_explained(client):
    answers = {
        "jobs/jobs?status=finished!": (400, "A status is one of"),
        "jobs/jobs?column=tenant_id&value=seven": (400, "tenant_id takes a whole number"),
        "jobs/jobs?column=tenant&value=7": (400, "Its own are: tenant_id"),
        "jobs/jobs?column=claim_token&value=7": (400, "cannot be searched"),
        "jobs/jobs?task=%00": (400, "cannot store"),
        "jobs/jobs?cursor=x": (400, "whole number"),
        "jobs/?period=soon": (400, "not a duration"),
        "jobs/?period=0": (400, "between a minute and a year"),
        "jobs/job": (400, "whole number"),
        f"jobs/job?id={10**30}": (400, "out of range"),
        "jobs/job?id=%237": (404, "has no job #7"),
        "emails/topics": (404, "Only a JobQueue"),
        "orders/": (404, "no such page"),
    }
    for path, (status, words) in answers.items():
        response = client.get(path)
        assert (response.status_code, words in response.text) == (status, True), path


def test_a_job_shows_its_result_errors_and_dependencies(app, client, greet):
    done = app.enqueue(greet, "Ada")
    [dead] = dead_jobs(app, "out of paper")
    with app.Session.begin() as session:
        parent = session.enqueue(greet, "Alan")
        child = session.enqueue(greet.using(after=[parent]), "Grace")
        app.jobs.pause(session, "mail")

    def shown(job):
        return unescape(text_of(client.page("jobs/job", id=job)))

    assert 'Arguments { "name": "Ada" } Result "Hello, Ada"' in shown(done)
    assert re.search("Attempt 1 .* out of paper Traceback .* raise Abort", shown(dead))
    assert f"Depends on greet #{parent.id} pending" in shown(child.id)
    assert f"Needed by greet #{child.id} waiting" in shown(parent.id)
    assert "Its queue is paused" in shown(parent.id)


def test_workers_schedules_and_topics_are_listed(app, client):
    app.jobs.task(name="prune", cron="0 3 * * *", timezone="Europe/Berlin")(lambda: None)
    topic = app.jobs.topic("order.paid")
    topic.subscriber(group="warehouse", queue="slow")(lambda event: None)
    with app.Session.begin() as session:
        session.publish(topic, {"order": 1})
    assert "prune cron task in default no worker yet 0 3 * * * Europe/Berlin" in text_of(
        client.page("jobs/schedules")
    )
    assert "warehouse no worker yet slow 1" in text_of(client.page("jobs/topics"))
    with app.jobs.worker(queues=["default"], concurrency=7):
        wait_until(lambda: "alive default 0 of 7" in text_of(client.page("jobs/workers")))
        wait_until(lambda: "default no runs yet" in text_of(client.page("jobs/schedules")))


def test_stored_schedules_come_a_page_at_a_time(app, client):
    task = app.jobs.task(name="poll")(lambda: None)
    with app.Session.begin() as session:
        for n in range(101):
            app.jobs.schedule(session, f"<b>{n:03}", task, every=300)
    app.sql("UPDATE jobs_schedules SET next_tick = '2020-01-01' WHERE name = '<b>007'")
    first = text_of(client.page("jobs/schedules"))
    assert "&lt;b&gt;099 poll in default no runs yet every 5m" in first
    assert ";100" not in first
    assert "101 schedules. 1 overdue" in first
    assert ";100" in text_of(client.page("jobs/schedules?after=<b>099"))
    assert ";008" not in text_of(client.page("jobs/schedules?overdue=1"))


def test_a_workers_problems_are_listed(app, client):
    report_problem(app, "its event loop is blocked")
    assert "unhealthy its event loop is blocked" in text_of(client.page("jobs/workers"))


def test_the_link_to_a_group_of_dead_letters_holds_no_password(app, client):
    at_the_cut = f"{'x' * 176} amqp://ada:hunter2@mq"
    dead = dead_jobs(app, "No login with password=hunter2", at_the_cut)
    page = client.page("jobs/dead")
    assert "hunt" not in page
    links = {unescape(link) for link in re.findall(r'href="([^"]+error_pattern=[^"]+)"', page)}
    assert sorted(client.listed(client.base_url.join(link)) for link in links) == [
        [job] for job in dead
    ]


def test_the_doctor_s_findings_come_with_their_remedies(app, client):
    app.sql("DROP INDEX jobs_claim")
    with app.Session() as session:
        findings = diagnose(session, app.jobs).findings
    page = unescape(re.sub("</?code[^>]*>", "`", client.page("jobs/doctor")))
    assert "jobs_claim" in page
    assert all(each.summary in page and each.remedy in page for each in findings)
    assert "Readings" in client.page("emails/doctor")


def test_rows_with_any_key_can_be_shown_and_retried(app, mount):
    class Base(DeclarativeBase):
        pass

    class Upload(QueueMixin, Base):
        __tablename__ = "Up/loads"
        folder: Mapped[str] = mapped_column(primary_key=True)
        number: Mapped[int] = mapped_column(primary_key=True)
        password_hash: Mapped[str] = mapped_column(default="hunter2")

    Base.metadata.create_all(app.engine)
    uploads = RowQueue(Upload, app.engine)

    @uploads.handler
    def scan(upload):
        raise Abort("infected")

    with app.Session.begin() as session:
        session.enqueue(Upload(folder="../a, b/%2F\n&é", number=1))
    uploads.worker(burst=True).run()
    client = mount(uploads)
    assert "1 dead job" in client.page("up-loads/dead")
    listing = client.page("up-loads/jobs")
    link = unescape(re.search(r'href="([^"]+/job\?id=[^"]+)"', listing)[1])
    page = client.page(client.base_url.join(link))
    assert "infected" in page
    assert "hunter2" not in listing + page
    client.submit("up-loads/retry", job=re.search(r'name="job" value="([^"]+)"', listing)[1])
    assert app.sql('SELECT queue_status FROM "Up/loads"') == ["pending"]


def test_an_async_application_mounts_it_behind_a_proxy(app):
    [job] = dead_jobs(app, "no")
    api = FastAPI()
    api.mount("/{team}/the queue", Dashboard(AsyncApp(app.url).jobs, authorize=lambda _: True))
    with served(api, root_path="/v1") as origin, Client(f"{origin}/red/the queue/") as client:
        for page in PAGES:
            assert 'href="/v1/red/the%20queue/jobs/dead"' in client.page(f"jobs/{page}")
        client.headers["cookie"] = f"sqla_queue_csrf={client.cookies['sqla_queue_csrf']}"
        response = client.submit("jobs/retry", job=job, back="dead")
        assert response.headers["location"].startswith("/v1/red/the%20queue/jobs/dead?")
    assert app.counts() == {"pending": 1}


def test_a_database_that_is_down_spoils_only_its_own_pages(app, mount):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = app.url.set(host="127.0.0.1", port=closed.getsockname()[1], password="hunter2")
        queues = {"Europe": JobQueue(Job, create_engine(down.set(query={}))), "Asia": app.jobs}
        client = mount(queues, prefix="")
        response = client.get("europe/")
    assert response.status_code == 503
    assert "Cannot connect to the database" in response.text
    assert "hunter2" not in response.text
    assert "Overview" in client.page("asia")


@pytest.mark.slow
def test_a_page_gives_up_behind_a_lock(app, client):
    with app.engine.begin() as migration:
        migration.exec_driver_sql("LOCK TABLE jobs")
        response = client.get("")
    assert (response.status_code, "lock timeout" in response.text) == (503, True)
    assert "Overview" in client.page("")


@pytest.mark.parametrize(
    ("values", "unit", "labels", "heights"),
    [
        ([0, None], JOBS, ["2", "1", "0"], [0, 0]),
        ([1, 4500], JOBS, ["6k", "3k", "0"], [1, 75]),
        ([0.05, 0.4], SECONDS, ["400ms", "200ms", "0"], [12.5, 100]),
        ([180], SECONDS, ["4m", "2m", "0"], [75]),
    ],
)
def test_charts_have_round_axes_and_hide_no_small_value(values, unit, labels, heights):
    chart = bar_chart([(datetime.now(UTC), value) for value in values], unit)
    assert [label for _, label in chart.levels] == labels
    assert [bar.height for bar in chart.bars] == heights


def test_a_connection_that_was_cut_in_the_pool_is_no_outage(app, client):
    client.page("jobs/workers")
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    assert app.sql(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}")
    assert "No workers" in client.page("jobs/workers")


def test_a_job_whose_lease_ran_out_is_not_just_said_to_run(app, client):
    running = "INSERT INTO jobs (task, status, lease_expires_at) VALUES ('work', 'processing', {})"
    app.sql(running.format("now() + interval '1 hour'"))
    assert "lease ran out" not in client.page("jobs/jobs")
    app.sql(running.format("now()"))
    assert client.page("jobs/jobs").count("lease ran out") == 1
    assert "its worker is probably gone" in client.page("jobs/job", id=2)


def test_the_overview_tells_of_overdue_schedules(app, client):
    with app.Session.begin() as session:
        app.jobs.schedule(session, "hourly", app.jobs.task(name="sync")(lambda: None), every=3600)
    assert "overdue" not in client.page("jobs/")
    app.sql("UPDATE jobs_schedules SET next_tick = now() - interval '1 hour'")
    assert "1 schedule overdue" in client.page("jobs/")


def test_a_list_reads_only_the_step_that_a_job_waits_in(app, client, monkeypatch):
    @app.jobs.task
    def checkout(ctx: Context):
        ctx.step("charge", dict)
        ctx.wait_for("approved", dict)

    job = app.enqueue(checkout)
    app.work()
    read, record = [], steps._record
    monkeypatch.setattr(steps, "_record", lambda row: read.append(row.name) or record(row))
    assert "Waits for the message approved" in text_of(client.page("jobs/jobs"))
    assert "Waits for the message approved" in client.after(client.submit("jobs/cancel", job=job))
    assert read == ["approved", "approved"]
