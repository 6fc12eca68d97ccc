"""When something is wrong, an open page says so, and stops saying that all is well."""

import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from sqla_queue import Context
from sqla_queue.dashboard import Dashboard
from sqla_queue.testing.postgres import PostgresServer
from tests.dashboard.browser.support import press, refresh_now, refresh_until, statuses
from tests.dashboard.browser.traffic import QUEUE, live_traffic
from tests.dashboard.support import served
from tests.support.app import App, Base
from tests.support.tenants import Tenants
from tests.support.waiting import PATIENCE, wait_until


def test_a_stopped_database_is_named_with_the_age_of_the_figures(page, mount):
    with PostgresServer(settings={"fsync": "off"}) as server:
        app = App(server.url)
        Base.metadata.create_all(app.engine)
        with live_traffic(app):
            page.clock.install()
            page.goto(f"{mount(app.jobs).base_url}jobs/workers")
            refresh_until(page, page.locator("time").is_visible)
            server.stop()
            outage = page.locator("#outage")
            refresh_until(page, outage.is_visible)
            expect(outage).to_contain_text("The database cannot answer.")
            page.clock.fast_forward("30:00")
            expect(outage).to_contain_text(re.compile(r"is 3\dm old"))
            expect(page.locator("#content")).not_to_contain_text("ago")
            expect(page.get_by_role("button", name="Stale")).to_be_disabled()
            server.start()
            refresh_until(page, outage.is_hidden)
            expect(page.get_by_role("button", name="Live")).to_be_visible()

        page.get_by_role("link", name="Doctor").click()
        expect(verdict := page.get_by_text("found nothing wrong")).to_be_visible()
        server.stop()
        refresh_until(page, verdict.is_hidden)
        assert page.reload().status == 503
        server.start()
        expect(page.get_by_role("heading", level=1)).to_have_text("Doctor")
        app.engine.dispose()


def test_a_stopped_dashboard_and_a_lost_login_are_told_apart(app, page, traffic):
    is_signed_in = True
    with ExitStack() as stack:
        page.goto(
            stack.enter_context(served(Dashboard(app.jobs, authorize=lambda _: is_signed_in)))
        )
        is_signed_in = False
        refresh_now(page)
        expect(page.get_by_role("alert")).to_contain_text("You are no longer signed in.")
    refresh_now(page)
    expect(page.get_by_role("alert")).to_contain_text("The dashboard does not answer.")


HANGING_WORKER = """
import os, time
from sqlalchemy import make_url
from tests.support.app import App

app = App(make_url(os.environ["DATABASE_URL"]))
app.jobs.task(name="hang")(lambda: time.sleep(600))
app.jobs.worker(queues=["default"], concurrency=2).run()
"""


def test_a_killed_worker_is_not_said_to_run_anything(app, page, traffic):
    app.enqueue_many(app.jobs.named("hang"), [{}, {}])
    environment = os.environ | {"DATABASE_URL": app.url.render_as_string(hide_password=False)}
    page.goto("jobs/workers")
    with subprocess.Popen([sys.executable, "-c", HANGING_WORKER], env=environment) as worker:
        row = page.get_by_role("row").filter(has_text=f"pid {worker.pid},")
        try:
            refresh_until(page, row.filter(has_text="2 of 2").is_visible)
        finally:
            worker.kill()
    # The entry is held at one missed report, so only its closed connection can give it away.
    age = "UPDATE jobs_registry SET updated_at = now() - interval '4s' WHERE kind = 'worker'"
    wait_until(lambda: app.sql(age) or refresh_now(page) or "silent" in row.inner_text())
    expect(row.locator("[data-label=Running]")).to_have_text("unknown")


def test_a_job_that_runs_on_is_not_said_to_be_cancelled(app, page, traffic):
    may_end = threading.Event()

    @app.jobs.task
    def export(ctx: Context):
        may_end.wait(PATIENCE)

    jobs = app.enqueue_many(export, [{}, {}])
    with app.jobs.worker(queues=["default"], concurrency=1), ExitStack() as stack:
        stack.callback(may_end.set)
        wait_until(lambda: "processing" in statuses(app, jobs))
        page.goto("jobs/jobs?task=export")
        for job in jobs:
            page.get_by_label(f"Select job {job}", exact=True).check()
        press(page, "Cancel")
        press(page, "Yes, cancel")
        told = "Cancelled 1 job. Told 1 running job to stop. It runs until its handler returns."
        expect(page.get_by_role("status")).to_have_text(told)
        expect(page.locator("tbody")).to_contain_text("told to stop")
        assert statuses(app, jobs) == ["processing", "cancelled"]


def test_a_queue_that_keeps_up_is_listed_and_one_without_a_worker_is_flagged(app, page, traffic):
    send = app.jobs.task(name="send", queue="mail")(lambda: None)
    app.enqueue(send.using(queue="exports"))
    app.work()
    app.enqueue(send.using(queue="sms"))
    page.goto("")
    rows = page.locator("tr[data-key]")
    expect(rows.locator("td.lead")).to_have_text(
        ["exports no worker", "mail no worker", "sms no worker", QUEUE]
    )
    expect(page.get_by_text("Jobs are due in queues that no worker takes: sms.")).to_be_visible()
    press(rows.first, "Pause")
    expect(page.get_by_role("status")).to_contain_text("Paused exports.")


def test_a_job_whose_task_no_worker_knows_is_not_said_to_await_its_turn(app, page, traffic):
    job = app.enqueue(app.jobs.named("misspelt").using(queue=QUEUE))
    page.goto(f"jobs/job?id={job}")
    expect(page.locator(".status")).to_contain_text("No live worker takes this task")
    page.goto("")
    expect(page.get_by_text(f"due in queues that no worker takes: {QUEUE}.")).to_be_visible()
    with app.Session.begin() as session:
        app.jobs.pause(session, QUEUE)
    page.goto(f"jobs/job?id={app.enqueue(app.jobs.named('visit').using(queue=QUEUE), number=1)}")
    expect(page.locator(".status")).to_contain_text("waits for a worker. Its queue is paused.")
    expect(page.locator(".status")).not_to_contain_text("No live worker")


@pytest.fixture
def tenants(url):
    """Two idle tenants, and one with live traffic."""
    tenants = Tenants(url, "acme", "globex", "initech")
    busy = App(url.update_query_dict({"options": "-csearch_path=initech"}))
    with live_traffic(busy):
        yield tenants
    busy.engine.dispose()
    tenants.engine.dispose()


def test_a_schema_is_chosen_and_changed(tenants, page, mount):
    idle = ["acme", "globex"]
    greet = tenants.jobs.task(name="greet")(lambda: None)
    for name in idle:
        tenants.enqueue(name, greet)
    page.goto(str(mount(tenants.jobs).base_url))
    page.get_by_role("link", name="initech").click()
    expect(page.locator("tr[data-key]", has_text=QUEUE)).to_be_visible()
    page.get_by_title("Choose another schema").click()
    page.get_by_label("Name contains").fill("GLO")
    press(page, "Search")
    expect(page.get_by_role("link", name="acme")).to_have_count(0)
    page.get_by_role("link", name="globex").click()
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Go to job id").fill("1")
    page.keyboard.press("Enter")
    press(page, "Cancel")
    press(page, "Yes, cancel")
    expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
    assert [tenants.counts(name) for name in idle] == [{"pending": 1}, {"cancelled": 1}]
