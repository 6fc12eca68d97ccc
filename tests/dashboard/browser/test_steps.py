"""A job's steps: seeing what it waits for, sending that, and retrying from one of them."""

from playwright.sync_api import expect

from sqla_queue import Abort, Context
from tests.dashboard.browser.support import press, refresh_now


def test_a_message_is_sent_and_a_job_retried_from_a_step(app, page, traffic):
    calls = []

    @app.jobs.task
    def checkout(ctx: Context):
        ctx.step("charge", calls.append, "charge")
        approval = ctx.wait_for("approved", dict)
        ctx.step("ship", calls.append, approval["by"])
        raise Abort("no courier")

    job = app.enqueue(checkout)
    app.work()
    page.goto(f"jobs/job?id={job}")
    expect(page.locator(".status")).to_have_text("Waits for the message approved, with no timeout.")
    expect(page.get_by_role("button", name="Run now")).to_have_count(0)
    page.get_by_label("Message").fill("{by: ops}")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("A message is JSON")
    page.goto(f"jobs/job?id={job}")
    page.get_by_label("Message").fill('{"by": "ops"}')
    refresh_now(page)
    press(page, "Send")
    expect(page.get_by_role("status")).to_have_text("Sent the message approved.")
    app.work()
    page.reload()
    steps = page.locator("#steps li")
    expect(steps.get_by_role("heading")).to_have_text(["charge", "approved", "ship"])
    starts = [bar.bounding_box()["x"] for bar in steps.locator("rect").all()]
    assert starts[0] <= starts[1] < starts[2]
    press(steps.last, "Retry from here")
    press(page, "Yes, retry")
    expect(page.get_by_role("status")).to_have_text("Retried 1 job.")
    app.work()
    assert calls == ["charge", "ops", "ops"]
