"""The dashboard's flows in headless Chromium."""

import threading

from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from sqla_queue import Context
from tests.dashboard.browser.support import press, refresh_now
from tests.dashboard.support import HOSTILE, PAGES, dead_jobs, served
from tests.support.waiting import PATIENCE


def test_a_group_of_dead_letters_is_retried(app, page):
    dead_jobs(app, "order 1 timed out", "order 22 timed out", "no such customer")
    page.goto("")
    page.get_by_role("link", name="Dead letters").click()
    press(page.get_by_role("listitem").filter(has_text="timed out"), "Retry")
    expect(page.get_by_role("heading", name="Retry 2 matching jobs?")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(2)
    press(page, "Yes, retry")
    expect(page.get_by_role("status")).to_have_text("Retried 2 jobs.")
    expect(page.get_by_role("listitem")).to_contain_text("no such customer")
    assert app.counts() == {"pending": 2, "dead": 1}
    page.reload()
    expect(page.get_by_role("status")).to_have_count(0)


def test_jobs_are_searched_selected_and_discarded(app, page):
    dead_jobs(app, "a", "b", columns={"tenant_id": 7})
    [other] = dead_jobs(app, "c", columns={"tenant_id": 8})
    page.goto("jobs/jobs")
    page.get_by_label("Column").select_option("tenant_id")
    page.get_by_label("Equals").fill("7")
    press(page, "Search")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_role("button", name="Discard", exact=True)).to_be_disabled()
    for box in page.get_by_label("Select job").all():
        box.check()
    expect(page.get_by_text("2 selected")).to_be_visible()
    press(page, "Discard")
    press(page, "Yes, discard")
    expect(page.get_by_text("None match this search")).to_be_visible()
    assert app.sql("SELECT id FROM jobs") == [other]

    page.get_by_label("Go to job id").fill(f" #{other} ")
    page.keyboard.press("Enter")
    press(page, "Discard")
    press(page, "Yes, discard")
    expect(page.get_by_text("No dead letters")).to_be_visible()


def test_a_running_job_shows_its_progress_and_is_cancelled(app, page):
    go_on, over = threading.Event(), threading.Event()

    @app.jobs.task
    def export(ctx: Context):
        ctx.progress(1, 4, "Reading")
        go_on.wait(PATIENCE)
        ctx.progress(3, 4, "Writing")
        while not ctx.cancelled and not over.wait(0.01):
            pass

    job = app.enqueue(export)
    with app.jobs.worker():
        try:
            page.goto(f"jobs/job?id={job}")
            go_on.set()
            expect(page.get_by_text("3 of 4")).to_be_visible()  # with no reload
            press(page, "Cancel")
            press(page, "Yes, cancel")
            expect(page.get_by_role("status")).to_contain_text("Told 1 running job to stop.")
            page.mouse.move(0, 0)
            expect(page.locator(".badge")).to_have_text("cancelled")
        finally:
            over.set()


def test_a_queue_is_paused_and_resumed(app, page, traffic):
    dead_jobs(app, "no", queue="mail & more")
    page.goto("")
    row = page.get_by_role("row").filter(has_text="mail & more")
    press(row, "Pause")
    expect(row).to_contain_text("paused")
    with app.Session() as session:
        assert app.jobs.paused(session) == ["mail & more"]
    press(row, "Resume")
    expect(row).not_to_contain_text("paused")
    press(page, "Pause all")
    expect(page.get_by_text("All queues are paused")).to_be_visible()


def test_updates_disturb_neither_typing_nor_a_selection(app, page):
    [first] = dead_jobs(app, "a")
    page.goto("jobs/jobs")
    rows, live = page.locator("tbody tr"), page.locator("#live")
    page.get_by_label(f"Select job {first}").check()
    page.mouse.move(0, 0)
    dead_jobs(app, "b")
    refresh_now(page)
    assert (rows.count(), live.inner_text()) == (1, "Held")

    page.get_by_label(f"Select job {first}").uncheck()
    page.mouse.move(0, 0)
    page.get_by_label("Task").fill("half a wo")
    refresh_now(page)
    assert (rows.count(), live.inner_text()) == (2, "Live")
    expect(page.get_by_label("Task")).to_have_value("half a wo")
    expect(page.get_by_label("Task")).to_be_focused()

    page.context.set_offline(True)
    refresh_now(page)
    assert (rows.count(), live.inner_text()) == (2, "Stale")


def test_every_page_fits_a_phone_and_runs_no_job_text(app, page):
    [job] = dead_jobs(app, HOSTILE + "x" * 500, task=HOSTILE + "y" * 100, queue=HOSTILE)
    page.set_viewport_size({"width": 360, "height": 740})
    for path in [*PAGES, f"job?id={job}"]:
        assert page.goto(f"jobs/{path}").ok
        refresh_now(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.locator("main img, main script").count() == 0
    expect(page.get_by_role("heading", level=1)).to_contain_text(HOSTILE)


def test_a_title_is_not_broken_to_make_room_for_the_buttons(app, page):
    [job] = dead_jobs(app, "no", task="send_monthly_receipt")
    page.goto(f"jobs/job?id={job}")
    assert page.get_by_role("heading", level=1).bounding_box()["height"] < 40


def test_the_theme_follows_the_system_until_it_is_switched(page):
    page.emulate_media(color_scheme="dark")
    page.goto("emails/")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_changes_need_no_script(app, browser, client):
    [job] = dead_jobs(app, "no")
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"{client.base_url}jobs/jobs")
        page.get_by_label(f"Select job {job}").check()
        press(page, "Retry")
        expect(page.get_by_role("status")).to_have_text("Retried 1 job.")


def test_a_form_on_another_site_changes_nothing(app, client, page):
    [job] = dead_jobs(app, "no")
    page.goto("")
    secret = page.locator("[name=csrf]").first.input_value()  # even one that knows this
    form = HTMLResponse(
        f'<form method=post action="{client.base_url}jobs/retry"><input name=job value={job}>'
        f"<input name=csrf value={secret}><button>Win a prize</button></form>"
    )
    with served(form, lifespan="off") as elsewhere:
        page.goto(elsewhere)
        press(page, "Win a prize")
        expect(page.locator("body")).to_contain_text("must come from the dashboard's own pages")
    assert app.counts() == {"dead": 1}
