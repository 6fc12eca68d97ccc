"""Finding a job, its cause and its flow, and seeing what schedules and tasks have done."""

import re
from uuid import UUID, uuid4

import pytest
from playwright.sync_api import expect
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import Abort, QueueMixin, RowQueue
from sqla_queue.queries import listing
from sqla_queue.testing import drain
from tests.dashboard.browser.support import follow, press, refresh_now, statuses, touch
from tests.dashboard.support import HOSTILE, dead_jobs
from tests.monitoring.test_reading import add
from tests.support.flows import fan_in

pytestmark = pytest.mark.usefixtures("traffic")


def confirm(page):
    touch(page.get_by_role("button", name=re.compile("^Yes")))


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_retrying_a_group_runs_that_cause_and_no_other(app, page):
    by_code = {
        code: dead_jobs(app, *(f"answered {code} for cus_{n} req_{uuid4().hex}" for n in range(4)))
        for code in (402, 404, 503)
    }
    page.goto("jobs/dead")
    expect(page.locator(".group", has_text="answered")).to_have_count(3)
    group = page.locator(".group", has_text="answered 503 for # #")
    expect(group.locator(".varying").first).to_contain_text("cus_2")
    refresh_now(page)
    assert fits(page)
    press(group, "Retry")
    confirm(page)
    expect(page.get_by_role("status")).to_contain_text("Retried 4 jobs")
    after = {code: set(statuses(app, ids)) for code, ids in by_code.items()}
    assert after == {402: {"dead"}, 404: {"dead"}, 503: {"pending"}}


def test_the_smallest_group_is_on_the_last_page(app, page):
    dead_jobs(app, *[f"no {'more ' * n}here" for n in range(1, 30)] * 2, HOSTILE)
    page.goto("jobs/dead")
    expect(page.locator(".group")).to_have_count(25)
    follow(page, "Smaller groups")
    expect(page.get_by_text("Page 2 of 2")).to_be_visible()
    expect(page.get_by_text(HOSTILE)).to_be_visible()


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def test_one_box_finds_a_customer_far_back_in_history(app, page, monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED", 300)
    payload = "jsonb_build_object('to', 'user' || n % 700 || '@example.com')"
    times = dict.fromkeys(("enqueued_at", "run_at", "finished_at"), "now()")
    columns = {"id": "-n", "queue": "'default'", "status": "'done'", "attempts": "1"}
    add(app, 2_000, "jobs_history", payload=payload, **columns, **times)
    page.goto("jobs/jobs")
    search(page, " User650@EXAMPLE.com ")
    expect(page.get_by_text("Searched back to the oldest job")).to_be_visible()
    expect(page.locator("tbody tr")).to_contain_text(["#-650", "#-1350"])
    expect(page.locator("tbody tr")).to_have_count(2)
    assert fits(page)
    touch(page.get_by_role("link", name="#-1350"))
    expect(page.get_by_role("heading", level=1)).to_have_text("work #-1350")


def test_a_long_search_can_be_stopped_and_resumed(app, page, monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED", 300)
    add(app, 1_000, payload="jsonb_build_object('to', 'cus_' || n)")
    page.route("**/*cursor=*", lambda route: None)  # the next stretch never arrives
    page.goto("jobs/jobs?argument=cus_3")
    press(page, "Stop searching")
    expect(page.get_by_text("Older jobs may match too")).to_be_visible()
    page.unroute("**/*cursor=*")
    follow(page, "Search further")
    expect(page.locator("tbody tr")).to_contain_text(['to="cus_3"'])


def test_schedules_show_what_their_runs_came_to(app, page):
    @app.jobs.task(cron="* * * * * *")
    def prune():
        raise Abort("No disk")

    sync = app.jobs.task(name="sync")(lambda: None)
    with app.Session.begin() as session:
        app.jobs.schedule(session, "often", sync, every=0.2)
        app.jobs.schedule(session, "seldom", sync, every=86_400)
    page.goto("jobs/schedules")
    failing, often, seldom = (page.locator("tr", has_text=n) for n in ("prune", "often", "seldom"))
    expect(failing).to_contain_text(re.compile("no worker yet.*never", re.DOTALL))
    with app.jobs.worker(queues=["default"]):
        expect(failing).to_contain_text(re.compile("No disk.*failing", re.DOTALL))
        expect(often).to_contain_text("succeeded")
        expect(seldom).to_contain_text(re.compile("no runs yet.*never", re.DOTALL))
        press(seldom, "Run now")
        expect(seldom).to_contain_text("1 done")
    with app.Session.begin() as session:  # a worker might leave one more tick pending
        drain(session, app.jobs, schedules=False, raise_errors=False)
    assert fits(page)
    follow(page, "Last run dead")
    expect(page.locator("tbody tr")).to_have_count(1)
    touch(failing.locator(".runs a.dead").first)
    expect(page.get_by_role("heading", level=1)).to_contain_text("prune #")


def test_discarded_jobs_stay_in_the_chart_of_failures(app, page):
    ids = dead_jobs(app, "a", "a", "a")
    page.goto("jobs/dead")
    press(page.locator(".group", has_text="Abort: a"), "Discard")
    confirm(page)
    expect(page.get_by_role("status")).to_contain_text("Discarded 3 jobs")
    assert statuses(app, ids) == [None] * 3
    page.goto("jobs/?task=fail")
    expect(page.get_by_text("3 failed", exact=True)).to_be_visible()


class Base(DeclarativeBase):
    pass


class Upload(QueueMixin, Base):
    __tablename__ = "uploads"
    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    number: Mapped[int]


def test_rows_with_uuids_are_newest_first(app, page, mount):
    Base.metadata.create_all(app.engine)
    for number in range(55):
        with app.Session.begin() as session:
            session.enqueue(Upload(number=number))
    page.goto(f"{mount([RowQueue(Upload, app.engine)]).base_url}uploads/jobs")
    expect(page.locator("tbody code")).to_have_text([f"number={n}" for n in range(54, 4, -1)])
    follow(page, "Older")
    expect(page.locator("tbody code")).to_have_text([f"number={n}" for n in range(4, -1, -1)])


def test_a_flow_shows_its_dead_parts_first_and_one_button_retries_it(app, page):
    flow = fan_in(app, 300, dead={150, 250})
    page.goto(f"jobs/job?id={flow.child}")
    boxes = page.locator(".flow .box")
    dead = [f"dead #{flow.parents[150]}", f"dead #{flow.parents[250]}"]
    expect(boxes).to_contain_text([*dead, "done 298 jobs", f"#{flow.child}", f"#{flow.last}"])
    expect(boxes.first).to_contain_text("The scanner is offline")
    expect(boxes.first).to_be_in_viewport(ratio=1)
    assert fits(page)
    flow.mend()
    press(page, "Retry the flow")
    confirm(page)
    expect(page.get_by_role("status")).to_contain_text("Retried 4 jobs")
    app.work(queues=["default"])
    assert app.get(flow.last).status == "done"


def test_each_task_shows_its_rate_failures_and_duration(app, page):
    times = {"finished_at": "now()", "started_at": "now() - n % 2 * interval '4s'"}
    add(app, 120, "jobs_history", id="-n", status="'done'", run_at="now()", **times)
    dead_jobs(app, "a", "b")
    app.jobs.task(name="idle")(lambda: None)
    page.goto("jobs/")
    follow(page, "Tasks")

    def cells(task, *labels):
        row = page.locator(f"tr[data-key={task}]")
        return row.locator(", ".join(f"[data-label='{label}']" for label in labels))

    expect(cells("work", "Rate", "Mean run", "Longest run")).to_have_text(["2/min", "2s", "4s"])
    expect(cells("fail", "Failed attempts", "Dead")).to_have_text(["2 (100%)", "2"])
    expect(cells("idle", "Done")).to_have_text("0")
    expect(cells("visit", "Done")).not_to_have_text(cells("visit", "Done").inner_text())
    assert fits(page)
