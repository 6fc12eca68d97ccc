"""Back and double submission in Firefox, which restores forms and pages in its own way."""

import os
import shutil

import pytest
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.dashboard.browser.support import statuses
from tests.dashboard.support import dead_jobs
from tests.support.waiting import PATIENCE

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
GECKODRIVER = shutil.which("geckodriver")
OFFLINE = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
}

pytestmark = [
    pytest.mark.skipif(not (FIREFOX and GECKODRIVER), reason="Needs Firefox and geckodriver"),
    pytest.mark.usefixtures("traffic"),
]


@pytest.fixture(scope="module", params=["scripts", "no scripts"])
def firefox(request):
    options = FirefoxOptions()
    options.binary_location = FIREFOX
    options.add_argument("--headless")
    for name, value in (OFFLINE | {"javascript.enabled": request.param == "scripts"}).items():
        options.set_preference(name, value)
    # Without this variable, a release of Firefox ignores `services.settings.server`.
    service = FirefoxService(GECKODRIVER, env=os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"})
    with Firefox(options, service) as driver:
        driver.has_scripts = request.param == "scripts"
        yield driver


def find(firefox, path):
    wait = WebDriverWait(firefox, PATIENCE, 0.05, [StaleElementReferenceException])
    return wait.until(lambda _: firefox.find_element(By.XPATH, path))


def box(firefox, job):
    return find(firefox, f"//input[@name='job'][@value='{job}'][not(@data-moved)]")


def button(firefox, name):
    return find(firefox, f"//button[.='{name}']")


def test_ticks_never_come_back_on_other_jobs(app, client, firefox):
    *spared, fourth, a, b, c = dead_jobs(app, *"123456")
    firefox.get(f"{client.base_url}jobs/jobs?status=dead&task=fail")
    for job in (a, b, c):
        box(firefox, job).click()
    box(firefox, c).send_keys(Keys.ENTER)
    find(firefox, f"//a[span='#{fourth}']").click()
    find(firefox, f"//h1[.='fail #{fourth}']")
    spared += dead_jobs(app, "7", "8", "9")
    firefox.back()
    box(firefox, spared[-1])
    box(firefox, fourth).click()
    button(firefox, "Discard").click()
    button(firefox, "Yes, discard").click()
    find(firefox, "//*[@role='status']")
    left = "dead" if not firefox.has_scripts else None  # without scripts, Back loses the ticks
    assert statuses(app, [fourth, a, b, c]) == [None, left, left, left]
    assert set(statuses(app, spared)) == {"dead"}


def test_a_confirmation_survives_a_reload_and_a_double_click(app, client, firefox):
    jobs = dead_jobs(app, "a", "b")
    firefox.get(f"{client.base_url}jobs/jobs?status=dead&task=fail")
    find(firefox, "//button[@aria-label='Discard all matching']").click()
    find(firefox, "//h1[.='Discard 2 matching jobs?']")
    firefox.refresh()
    ActionChains(firefox).double_click(button(firefox, "Yes, discard")).perform()
    assert find(firefox, "//*[@role='status']").text == "Discarded 2 jobs."
    assert statuses(app, jobs) == [None, None]
    firefox.back()
    find(firefox, "//h1[.='Already done']")
