import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.browser.support import CHROMIUM, OFFLINE, SCREENS
from tests.dashboard.browser.traffic import live_traffic
from tests.support.waiting import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


# Playwright runs an event loop, which has to be gone before the async tests of other folders start.
@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("No chromium is installed on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(params=SCREENS)
def screen(request):
    return SCREENS[request.param]


@pytest.fixture
def page(browser, client, screen):
    """Fails the test on a script error, a breach of the policy, an alert or a foreign request."""
    problems = []
    with browser.new_context(base_url=str(client.base_url), **screen) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        yield page
    assert problems == []


@pytest.fixture
def traffic(app):
    with live_traffic(app):
        yield
