"""What the pages hide can be neither read nor guessed at in another way."""

import json

import pytest

from sqla_queue import Abort, Context
from tests.dashboard.support import HOSTILE, dead_jobs, text_of

URL = "postgresql://shop:hunter2@db/shop"


@pytest.mark.parametrize("padding", [0, 5_000], ids=["small", "large"])
def test_a_search_of_arguments_confirms_no_guess(app, client, padding):
    @app.jobs.task
    def sync(settings: dict): ...

    settings = {"a": "ada", "api_key": "sk_live_77", "pin_token": 4711, "url": URL}
    settings |= {"credentials": {"root": [True]}, "bo@example.org": 'a "b"', "x": "x" * padding}
    job = app.enqueue(sync.using(serial="redis://:swordfish@cache"), settings)
    guesses = ["sk_live_77", 'api_key": "sk_', ': "sk_live', "4711", ": 4711", "4711,", "root"]
    guesses += ['77",', 'ada",\n    "bo', "hunter2", "shop:hunter2@", "swordfish"]
    assert [each for each in guesses if client.listed(argument=each)] == []
    for shown in ("ada", "api_key", "db/shop", "bo@example.org", 'a "b"', "cache"):
        assert client.listed(argument=shown) == [job], shown


def test_a_search_of_errors_reads_them_as_they_are_shown(app, client):
    [job] = dead_jobs(app, f"cannot reach {URL}")
    assert [each for each in ("hunter2", "shop:h", "2@db") if client.listed(error=each)] == []
    for shown in ("CANNOT reach", "shop:***@db"):
        assert client.listed(error=shown) == [job]


@pytest.mark.parametrize(
    "quoted", ["/v1?api_key=hunter2&n=1", "access_token=hunter2", "{'client_secret': 'hunter2'}"]
)
def test_an_error_that_quotes_a_secret_by_name_hides_it(app, client, quoted):
    [job] = dead_jobs(app, f"Unexpected token: comma in {quoted}")
    for html in (client.page("jobs/job", id=job), client.page("jobs/dead")):
        assert ("Unexpected token: comma" in html, "hunter2" in html) == (True, False)
    assert client.listed(error="hunter2") == []


def test_a_search_of_a_column_confirms_no_guess(app, client):
    dead_jobs(app, URL)
    guesses = {name: json.dumps({"api_key": "a"}) for name in ("payload", "headers", "result")}
    for name, guess in (guesses | {"last_error": f"Abort: {URL}"}).items():
        response = client.get("jobs/jobs", params={"column": name, "value": guess})
        assert (response.status_code, "cannot be searched" in response.text) == (400, True), name


def test_no_link_holds_a_password(app, client):
    [job] = dead_jobs(app, "no", serial=URL)
    assert "hunter2" not in client.page("jobs/job", id=job)


def test_the_results_of_steps_are_hidden_by_name_and_stay_text(app, client):
    @app.jobs.task
    def sign_in(ctx: Context):
        ctx.step("fetch token", lambda: "hunter2")
        ctx.step("connect", lambda: {"api_key": "hunter2", "url": URL})
        ctx.step(HOSTILE, lambda: HOSTILE)
        raise Abort("no")

    job = app.enqueue(sign_in)
    app.work()
    html = client.page("jobs/job", id=job)
    assert "shop:***@db" in html
    assert "hunter2" not in html
    assert "<img src=x" not in html


def test_a_large_argument_is_shown_and_crowds_out_no_other(app, client):
    @app.jobs.task
    def send(html: str, customer: str, private_key: str): ...

    job = app.enqueue(send, "Dear Ann" + " word" * 20_000 + " needle", "cus_1199", "hunter2 " * 999)
    for _ in ("live", "finished"):
        for html in (client.page("jobs/jobs", argument="needle"), client.page("jobs/job", id=job)):
            shown = [each in text_of(html) for each in ("Dear Ann", "cus_1199", "hunter2")]
            assert shown == [True, True, False]
        assert client.listed(argument="hunter2") == []
        app.work()
