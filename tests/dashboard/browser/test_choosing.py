"""Under live traffic, a change reaches what the operator chose and nothing else."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser.support import follow, is_phone, press, refresh_now, statuses, touch
from tests.dashboard.browser.traffic import QUEUE
from tests.dashboard.support import dead_jobs

pytestmark = pytest.mark.usefixtures("traffic")

DEAD = "jobs/jobs?status=dead&task=fail"


def box(page, job):
    return page.get_by_label(f"Select job {job}", exact=True)


def row(page, queue):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=queue, exact=True))


def paused(app):
    with app.Session() as session:
        return app.jobs.paused(session)


def centre_of(target):
    target.scroll_into_view_if_needed()
    place = target.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def stop_timers(page):
    """From now on the page refreshes only when the test says so, and moments last."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)


def test_ticks_come_back_on_their_own_jobs(app, page):
    *spared, fourth, a, b, c = dead_jobs(app, *"123456")
    page.goto(DEAD)
    for job in (a, b, c):
        touch(box(page, job))
    follow(page, f"fail #{fourth}")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"fail #{fourth}")
    spared += dead_jobs(app, "7", "8", "9")
    page.go_back()
    expect(box(page, spared[-1])).not_to_be_checked()
    touch(box(page, fourth))
    press(page, "Discard")
    expect(page.get_by_role("heading", level=1)).to_have_text("Discard 4 jobs?")
    press(page, "Yes, discard")
    expect(page.get_by_role("status")).to_have_text("Discarded 4 jobs.")
    assert app.sql("SELECT id FROM jobs WHERE task = 'fail' ORDER BY id") == spared
    expect(page.get_by_text("0 selected")).to_be_visible()


def test_a_tick_outlasts_its_place_on_the_page(app, page):
    [job] = dead_jobs(app, "first")
    page.goto(DEAD)
    touch(box(page, job))
    later = dead_jobs(app, *["later"] * 50)
    page.reload()
    expect(page.get_by_text("1 selected, 1 not on this page")).to_be_visible()
    press(page, "Retry")
    expect(page.get_by_role("status")).to_have_text("Retried 1 job.")
    assert statuses(app, [job, later[0]]) == ["pending", "dead"]


def test_a_press_does_not_land_on_a_queue_that_has_just_moved_there(app, page):
    dead_jobs(app, "no", queue="mail")
    stop_timers(page)
    page.goto("")
    point = centre_of(row(page, "mail").get_by_role("button"))
    dead_jobs(app, "no", queue="invoices")
    refresh_now(page)
    assert centre_of(row(page, "invoices").get_by_role("button")) == pytest.approx(point, abs=3)
    (page.touchscreen.tap if is_phone(page) else page.mouse.click)(*point)
    expect(page.get_by_text("only just moved")).to_be_visible()
    page.clock.run_for(1000)
    press(row(page, "mail"), "Pause")
    expect(page.get_by_role("status")).to_contain_text("Paused mail.")
    assert paused(app) == ["mail"]


def test_rows_hold_still_under_a_pointer_or_after_a_touch(app, page):
    dead_jobs(app, "no", queue="mail")
    stop_timers(page)
    page.goto("")
    lag = row(page, "mail").get_by_text("none")
    lag.tap() if is_phone(page) else lag.hover()
    dead_jobs(app, "no", queue="mail")
    refresh_now(page)
    expect(row(page, "mail").locator("[data-label=Dead]")).to_have_text("2")  # which moves nothing
    dead_jobs(app, "no", queue="invoices")
    refresh_now(page)
    assert (row(page, "invoices").count(), page.locator("#live").inner_text()) == (0, "Held")
    page.mouse.move(0, 0)
    page.clock.run_for(8000)
    refresh_now(page)
    expect(row(page, "invoices")).to_be_visible()


def test_the_focus_stays_with_its_job(app, page):
    [job] = dead_jobs(app, "first")
    page.goto(DEAD)
    link = page.get_by_role("link", name=f"fail #{job}", exact=True)
    link.evaluate("link => link.focus({focusVisible: false})")
    [newer] = dead_jobs(app, "second")
    refresh_now(page)
    expect(box(page, newer)).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"fail #{job}")


def test_resume_all_undoes_only_pause_all(app, page):
    page.goto("")
    press(row(page, QUEUE), "Pause")
    expect(page.get_by_role("status")).to_contain_text(f"Paused {QUEUE}.")
    press(page, "Pause all")
    expect(row(page, QUEUE)).to_contain_text("paused by name")
    press(page, "Resume all")
    expect(page.get_by_role("status")).to_contain_text(f"but those paused by name: {QUEUE}")
    assert paused(app) == [QUEUE]


def test_enter_on_a_checkbox_does_nothing(app, page):
    [job] = dead_jobs(app, "no")
    page.goto(DEAD)
    posts = []
    page.on("request", lambda sent: sent.method == "POST" and posts.append(sent.url))
    touch(box(page, job))
    box(page, job).press("Enter")
    press(page, "Discard")
    expect(page.get_by_role("heading", level=1)).to_have_text("Discard 1 job?")
    assert [url.rpartition("/")[2] for url in posts] == ["discard"]


def test_all_matching_means_the_jobs_that_were_searched_and_counted(app, page):
    other, *counted = dead_jobs(app, "no such customer", "timed out", "timed out")
    page.goto(DEAD)
    page.get_by_label("Error contains").fill("timed")
    expect(page.get_by_role("button", name="Discard all matching")).to_be_disabled()
    expect(page.get_by_text("Search first")).to_be_visible()
    press(page, "Search")
    expect(box(page, other)).to_have_count(0)
    press(page, "Discard all matching")
    page.wait_for_url("**/confirm?*")
    [late] = dead_jobs(app, "timed out")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Discard 2 matching jobs?")
    press(page, "Yes, discard")
    expect(page.get_by_role("status")).to_have_text("Discarded 2 jobs.")
    assert statuses(app, [other, *counted, late]) == ["dead", None, None, "dead"]


def test_a_confirmation_that_is_sent_twice_reports_its_change(app, page):
    dead_jobs(app, "a", "b")
    page.goto(DEAD)
    press(page, "Discard all matching")
    yes = page.get_by_role("button", name="Yes, discard")
    # The first click's request arrives, and the browser drops its answer for the second's.
    fields = yes.evaluate("({form}) => Object.fromEntries(new FormData(form))")
    assert page.request.post("jobs/confirm", form=fields).ok
    touch(yes)
    expect(page.get_by_role("status")).to_have_text("Discarded 2 jobs.")
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("Already done")


def test_the_second_half_of_a_double_click_does_not_press_the_next_page(app, page):
    page.goto("")
    press(page, "Pause all")
    resume = page.get_by_role("button", name="Resume all")
    page.wait_for_load_state()
    resume.hover()
    page.evaluate("addEventListener('submit', () => window.sent = true)")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert (page.evaluate("window.sent"), paused(app)) == (None, ["*"])


def test_discarding_a_job_that_another_waits_for_warns(app, page):
    [parent] = dead_jobs(app, "no")
    app.enqueue(app.jobs.tasks["fail"].using(after=[parent]), "child")
    page.goto(f"jobs/job?id={parent}")
    press(page, "Discard")
    expect(page.get_by_role("alert")).to_contain_text("1 other job waits for this job")


def test_jobs_are_rescheduled_and_run_now(app, page):
    remind = app.jobs.task(name="remind")(lambda: None)
    first, second = (app.enqueue(remind.using(delay=3600)) for _ in range(2))
    page.goto("jobs/jobs?status=scheduled")
    press(page, "Reschedule all matching")
    page.get_by_label("When").fill("tomorrow-ish")
    page.get_by_label("Queue").fill("bulk")
    press(page, "Yes, reschedule")
    expect(page.get_by_role("alert")).to_contain_text("neither a delay")
    page.get_by_label("When").fill("2090-01-31 09:30")
    press(page, "Yes, reschedule")
    expect(page.get_by_role("status")).to_have_text("Rescheduled 2 jobs.")
    follow(page, f"remind #{first}")
    press(page, "Run now")
    press(page, "Yes, run now")
    expect(page.get_by_role("status")).to_have_text("Brought forward 1 job.")
    app.work()
    assert statuses(app, [first, second]) == ["done", "pending"]
    assert (app.get(second).run_at.year, app.get(second).queue) == (2090, "bulk")
