"""Browsers that reach only this machine, and what an operator does in them."""

import shutil

from tests.support.waiting import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True},
}


def is_phone(page):
    return page.viewport_size == SCREENS["phone"]["viewport"]


def touch(target):
    """Tap on a phone, and click on a desktop."""
    target.tap() if is_phone(target.page) else target.click()


def press(scope, name):
    touch(scope.get_by_role("button", name=name, exact=True))


def follow(scope, name):
    touch(scope.get_by_role("link", name=name, exact=True))


def refresh_now(page):
    """Do what the page's timer does every few seconds, and wait for it."""
    page.wait_for_load_state()
    page.evaluate("refresh()")


def refresh_until(page, condition):
    """A page that was slow to load rests for up to a minute, which is too long to wait for."""
    wait_until(lambda: refresh_now(page) or condition())


def statuses(app, ids):
    """The status of each of these jobs, or `None` for one that was discarded."""
    return [job and job.status for job in map(app.get, ids)]
