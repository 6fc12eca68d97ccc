"""Who gets in to a mounted dashboard, what they may change, and what job text can do."""

import re

import pytest
from starlette.responses import RedirectResponse

from sqla_queue import DefinitionError
from sqla_queue.dashboard import Dashboard
from tests.dashboard.support import HOSTILE, PAGES, dead_jobs

CHANGES = ["retry", "cancel", "discard", "run-now", "reschedule", "confirm", "pause", "resume"]


def test_mounting_needs_an_authorisation_function(app):
    with pytest.raises(TypeError, match="authorize"):
        Dashboard(app.jobs)
    for not_a_function in (None, True):
        with pytest.raises(DefinitionError, match="authorize= takes a function"):
            Dashboard(app.jobs, authorize=not_a_function)
    with pytest.raises(DefinitionError, match="JobQueue or a RowQueue"):
        Dashboard(app.engine, authorize=bool)


def is_staff(request):
    return request.headers.get("x-role") == "staff"


async def is_staff_async(request):
    return is_staff(request)


@pytest.mark.parametrize(
    "authorize", [is_staff, is_staff_async, lambda request: is_staff_async(request)]
)
def test_every_path_is_refused_unless_the_application_agrees(app, mount, authorize):
    [job] = dead_jobs(app, "no")
    client = mount(authorize=authorize)
    assert client.get("jobs/", headers={"x-role": "staff"}).status_code == 200
    paths = ["", "-/live.js", "nowhere", f"jobs/job?id={job}", *(f"jobs/{each}" for each in PAGES)]
    assert {client.get(path).status_code for path in paths} == {403}
    assert client.submit("jobs/retry", job=job).status_code == 403
    assert app.counts() == {"dead": 1}


@pytest.mark.parametrize(
    ("authorize", "status"),
    [
        (lambda request: None, 403),
        (lambda request: "false", 500),
        (lambda request: request.is_disconnected, 500),
        (lambda request: 1 / 0, 500),
        (lambda request: RedirectResponse("/login", 302), 302),
    ],
)
def test_nothing_but_true_lets_a_request_in(mount, authorize, status):
    response = mount(authorize=authorize).get("")
    assert response.status_code == status
    assert "Overview" not in response.text


def test_changes_from_other_sites_are_refused(app, client):
    [job] = dead_jobs(app, "no")
    for headers in [
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://elsewhere.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
    ]:
        assert client.submit("jobs/retry", headers, job=job).status_code == 403, headers
    for secret in ["", "0" * 64, "é"]:
        assert client.submit("jobs/retry", job=job, csrf=secret).status_code == 403
    client.cookies.clear()
    for headers in [{}, {"cookie": "sqla_queue_csrf="}]:
        assert client.post("jobs/retry", data={"job": job}, headers=headers).status_code == 403
    assert app.counts() == {"dead": 1}

    own = {"origin": f"http://{client.base_url.netloc.decode()}"}
    assert client.submit("jobs/retry", own, job=job).status_code == 303
    assert app.counts() == {"pending": 1}


def test_a_get_changes_nothing(app, client):
    [job] = dead_jobs(app, "no")
    for change in CHANGES:
        assert client.get(f"jobs/{change}?job={job}").status_code == 404
    assert app.counts() == {"dead": 1}


@pytest.mark.parametrize("read_only", [True, lambda request: not is_staff(request)])
def test_a_read_only_dashboard_offers_and_accepts_no_change(app, mount, read_only):
    [job] = dead_jobs(app, "no")
    client = mount(read_only=read_only)
    for page in [*PAGES, f"job?id={job}"]:
        assert "formaction" not in client.page(f"jobs/{page}")
    for change in CHANGES:
        response = client.submit(f"jobs/{change}", job=job)
        assert (response.status_code, response.text) == (403, "This dashboard is read-only\n")
    assert app.counts() == {"dead": 1}
    as_staff = client.submit("jobs/retry", {"x-role": "staff"}, job=job)
    assert as_staff.status_code == (403 if read_only is True else 303)


def test_a_form_leads_back_only_to_the_dashboard(client):
    for back in ["//elsewhere.example", "https://elsewhere.example/", "../../..", "jobs?\r\nx: y"]:
        location = client.submit("jobs/pause", back=back).headers["location"]
        assert re.fullmatch(r"/admin/queue/jobs/(jobs)?\?[\w%&=]+", location)


def test_an_oversized_form_is_refused(client):
    assert client.submit("jobs/retry", job="1" * 1_050_000).status_code == 413


def test_pages_allow_nothing_inline_and_nothing_from_elsewhere(client):
    for page in [*PAGES, "nowhere"]:
        response = client.get(f"jobs/{page}")
        policy = response.headers["content-security-policy"]
        assert set(re.findall(r" ([^\s;]+)(?=;|$)", policy)) == {"'none'", "'self'"}
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert response.headers["cache-control"] == "no-store"
        for link in re.findall(r'(?:href|src|action)="([^"]*)"', response.text):
            assert link.startswith("/admin/queue/")


def test_job_text_stays_text(app, client):
    text = f"{HOSTILE}\x1b[2J\u202e"
    [job] = dead_jobs(app, text, task=HOSTILE, queue=HOSTILE)
    app.sql(
        "UPDATE jobs SET claimed_by = :text, serial_key = :text, headers = payload, "
        "result = jsonb_build_object(CAST(:text AS text), payload), "
        "progress = jsonb_build_object('done', 1, 'message', CAST(:text AS text))",
        text=text,
    )
    pages = [client.page(f"jobs/{page}") for page in ("", "jobs", "dead", f"job?id={job}")]
    paused = client.submit("jobs/pause", queue=HOSTILE, back="workers")
    pages += [
        client.page("jobs/", queue=text),
        client.page("jobs/jobs", task=HOSTILE, error=HOSTILE, error_pattern=HOSTILE),
        client.get("jobs/jobs", params={"column": HOSTILE, "value": HOSTILE}).text,
        client.get("jobs/job", params={"id": text}).text,
        client.page("jobs/confirm", plan=client.plan("jobs/discard", job=job, back=f"?{text}")),
        client.page(client.base_url.join(paused.headers["location"])),
    ]
    for page in pages:
        assert "&lt;img src=x" in page
        assert not re.search("<img src=x|<script>|\x1b|\u202e", page)


def test_passwords_are_hidden(app, client):
    [job] = dead_jobs(app, "cannot reach postgresql://shop:hunter2@db/shop")
    app.sql(
        "UPDATE jobs SET payload = CAST(:secrets AS jsonb), headers = CAST(:secrets AS jsonb)",
        secrets='{"user": {"Password": "hunter2"}, "api_key": "hunter2", "name": "ada"}',
    )
    for page in ("jobs", "dead", f"job?id={job}"):
        html = client.page(f"jobs/{page}")
        assert "hunter2" not in html
        assert "shop:***@db" in html
    assert "ada" in html
