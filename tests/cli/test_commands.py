"""Looking at jobs and mending them from the command line."""

import json
import time
from decimal import Decimal

import pytest
from sqlalchemy.orm import Session

from sqla_queue import Abort
from sqla_queue.cli.commands import changes
from sqla_queue.queries import listing
from tests.support.app import Email, Order
from tests.support.presence import report_problem
from tests.support.waiting import wait_until

HOSTILE = "[bold red]x[/] \x1b[2J\x9b\u202e :smile:"


@pytest.fixture
def failed(shop):
    """Jobs 1 and 2 are dead, 3 is done and 4 is scheduled. Each is of the tenant with its id."""

    @shop.jobs.task(queue="mail")
    def send(number: int, note: str = HOSTILE):
        if number < 3:
            raise Abort(f"No route {number} {note}")
        return "sent"

    for number in (1, 2, 3, 4):
        shop.enqueue(send.using(columns={"tenant_id": number}, delay=3600 * (number == 4)), number)
    shop.work()
    return shop


def test_status_shows_what_is_stuck(cli, failed):
    failed.sql("INSERT INTO jobs (task, run_at) VALUES ('send', now() - interval '2 hours')")
    lines = [" ".join(line.split()) for line in cli("status", "shop").stdout.splitlines()]
    assert lines[0] == "jobs: 2 pending, 1 done, 2 dead"
    assert lines[2:4] == ["default 1 0 0 0 0 2h no worker", "mail 0 1 0 0 2"]
    assert "emails: no jobs" in lines
    [document] = cli.json("status", "shop:jobs")
    assert (document["counts"]["dead"], document["depths"][1]["scheduled"]) == (2, 1)


def test_status_lists_the_queues_that_keep_up(cli, shop):
    send = shop.jobs.task(name="send", queue="mail")(lambda: None)
    shop.enqueue(send.using(queue="exports"))
    shop.work()
    lines = [" ".join(line.split()) for line in cli("status", "shop:jobs").stdout.splitlines()]
    assert lines[2:4] == ["exports 0 0 0 0 0", "mail 0 0 0 0 0"]


def test_watching_outlasts_a_lost_connection_and_ends_on_ctrl_c(cli, shop, monkeypatch):
    def meanwhile():
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        yield shop.sql(
            f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}"
        )
        yield shop.sql("INSERT INTO jobs (task) VALUES ('send')")
        raise KeyboardInterrupt

    steps = meanwhile()
    monkeypatch.setattr(time, "sleep", lambda _: next(steps))
    result = cli("status", "shop:jobs", "--watch", "--json", code=130)
    reports = map(json.loads, result.stdout.splitlines())
    assert [report[0]["counts"]["pending"] for report in reports] == [0, 1]
    assert "Not up to date" in result.stderr


def test_list_filters_pages_and_searches_to_the_end(cli, failed, monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED", 1)
    assert cli("list", "shop:jobs", "--status", "DEAD", "--ids").stdout == "2\n1\n"
    assert "--cursor 3" in cli("list", "shop:jobs", "--limit", 2).stderr
    assert cli("list", "shop:jobs", "--cursor", 3, "--ids").stdout == "2\n1\n"
    [job] = cli.json("list", "shop:jobs", "--column", "tenant_id=1")
    assert (job["id"], job["payload"], job["columns"]) == (1, {"number": 1}, {"tenant_id": 1})
    assert cli("list", "shop:jobs", "--task", "other").stdout == "No jobs match.\n"


def test_null_finds_jobs_without_a_value(cli, failed):
    cli("enqueue", "shop:jobs", "send", "number=5", "--column", "tenant_id=null")
    assert cli("list", "shop:jobs", "--column", "Tenant_ID= NULL", "--ids").stdout == "5\n"


def test_times_go_by_the_databases_clock(cli, failed):
    failed.sql(
        "CREATE FUNCTION statement_timestamp() RETURNS timestamptz LANGUAGE sql STABLE "
        "AS $$ SELECT pg_catalog.statement_timestamp() + interval '49 hours 1 minute' $$"
    )
    failed.sql(f"ALTER DATABASE {failed.url.database} SET search_path = public, pg_catalog")
    row = cli("list", "shop:jobs", "--limit", 1).stdout.splitlines()[1].split()
    assert (row[3], row[-2:]) == ("due", ["2d", "ago"])


def test_show_has_the_arguments_and_the_traceback(cli, failed):
    output = cli("show", "shop:jobs", 1).stdout
    assert '"number": 1' in output
    assert "Attempt 1" in output
    assert 'raise Abort(f"No route' in output
    assert cli.json("show", "shop:jobs", 3)["result"] == "sent"
    assert "has no job 9" in cli.error("show", "shop:jobs", 9, code=1)
    assert "whole number" in cli.error("show", "shop:jobs", "nine")


@pytest.mark.parametrize(
    "words", [["list"], ["show", 1], ["dead"], ["list", "--json"], ["show", 1, "--json"]]
)
def test_a_password_in_a_jobs_error_is_masked(cli, shop, words):
    urls = "amqp://ada:hunter2@broker or host=db PASSWORD='a hunter2'"

    @shop.jobs.task
    def connect():
        raise Abort(f"No route to {urls}")

    shop.enqueue(connect)
    shop.work()
    output = cli(words[0], "shop:jobs", *words[1:]).stdout
    assert "ada:***@broker" in output
    assert "hunter2" not in output


@pytest.mark.parametrize("words", [["list"], ["show", 1], ["dead"], ["show", 1, "--json"]])
def test_a_jobs_text_stays_text(cli, failed, words):
    output = cli(words[0], "shop:jobs", *words[1:]).stdout
    assert "[bold red]x[/]" in output
    assert ":smile:" in output
    assert not set(output) & set("\x1b\x9b\u202e")


def test_a_group_of_dead_jobs_is_retried_by_its_pattern(cli, failed):
    [group] = cli.json("dead", "shop:jobs")
    assert (
        cli("retry", "shop:jobs", "--error-pattern", group["error_pattern"]).stdout
        == "Retried 2 jobs.\n"
    )
    assert failed.counts() == {"pending": 3, "done": 1}


def test_ids_that_cannot_be_mended_are_named_and_the_rest_are(cli, failed):
    result = cli("retry", "shop:jobs", "-", input="1\r\n3\n\n9\n1\n", code=1)
    assert result.stdout == "Retried 1 job.\n"
    assert "Job 3 is done" in result.stderr
    assert "Job 9 does not exist" in result.stderr
    assert failed.get(1).status == "pending"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["discard"], 2, "Say what to discard"),
        (["discard", "--all"], 2, "This would discard 2 jobs in jobs. Pass --yes"),
        (["discard", "--error", "", "--yes"], 2, "--error is empty"),
        (["cancel", "--error-pattern", "", "--yes"], 2, "--error-pattern is empty"),
        (["discard", "--column", "tenant_id=", "--yes"], 2, "takes a whole number"),
        (["discard", "--status", "pending", "--yes"], 2, "Only dead jobs"),
        (["discard", 1, "--all", "--yes"], 2, "not both"),
        (["discard", 1, "oops"], 2, "whole number"),
        (["discard", 1, "--task", "other"], 1, "does not match the filter"),
        (["discard", "-", "--yes"], 0, "Discarded 0 jobs"),
        (["discard", 1, "--dry-run"], 0, "Would discard 1 job."),
        (["cancel", "--all", "--dry-run"], 0, "Would cancel 1 job."),
        (["retry", "--status", "scheduled", "--dry-run"], 0, "Would retry 0 jobs."),
    ],
)
def test_nothing_is_destroyed_by_accident(cli, failed, words, code, message):
    assert message in cli(words[0], "shop:jobs", *words[1:], code=code).output
    assert failed.counts() == {"pending": 1, "done": 1, "dead": 2}


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("list shop:jobs --task Send", "no task 'Send'. Did you mean send?"),
        ("retry shop:jobs --queue mial", "no queue 'mial'. Did you mean mail?"),
        ("enqueue shop:jobs send number=5 --queue Mail", "no queue 'Mail'. Did you mean mail?"),
    ],
)
def test_a_mistyped_name_gets_a_hint(cli, failed, words, hint):
    assert hint in cli(*words.split()).stderr


def test_a_name_that_only_jobs_have_gets_no_hint(cli, failed):
    failed.sql("INSERT INTO jobs (task, queue) VALUES ('send2', 'mail2')")
    assert cli("list", "shop:jobs", "--task", "send2", "--queue", "mail2").stderr == ""


def test_bulk_work_goes_in_batches(cli, failed, monkeypatch):
    monkeypatch.setattr(changes, "BATCH", 1)
    assert cli.json("discard", "shop:jobs", "--queue", "mail", "--yes")["count"] == 2
    assert cli("cancel", "shop:jobs", "--all", "-y").stdout == "Cancelled 1 job.\n"
    assert failed.counts() == {"done": 1, "cancelled": 1}


def test_discarding_warns_of_the_jobs_that_wait(cli, failed):
    failed.enqueue(failed.jobs.tasks["send"].using(after=[1]), 5)
    assert "1 other job waits for this job" in cli("discard", "shop:jobs", 1).stderr
    assert cli("discard", "shop:jobs", 2).stderr == ""


def test_a_job_that_runs_on_is_not_called_cancelled(cli, failed):
    running = "status = 'processing', lease_expires_at = now() + interval '1h'"
    failed.sql(f"UPDATE jobs SET {running}, claim_token = 1 WHERE id = 1")
    said = cli("cancel", "shop:jobs", 1, 4).stdout
    assert said.startswith("Cancelled 1 job. Told 1 running job to stop.")


def test_pause_and_resume(cli, failed, monkeypatch):
    monkeypatch.setenv("SQLA_QUEUE_APP", "shop:jobs")
    assert cli("pause", "Mail").stdout == "Paused: mail.\n"
    assert "no task or job uses 'male'" in cli("pause", "--queue", "male").stderr
    assert cli.json("resume", "mail") == {"paused": ["male"]}
    assert cli("pause").stdout == "All queues are paused.\n"
    assert "resume them all" in cli.error("resume", "male")
    assert cli("resume", "shop:jobs").stdout == "Paused: male.\n"
    assert cli("resume", "shop:jobs").stdout == "No queue is paused.\n"


@pytest.fixture
def calls(shop):
    calls = []

    @shop.jobs.task
    def bill(order: Order, zip_code: str, total: Decimal, sizes: list[int], rush: bool = False):
        calls.append((order.id, zip_code, total, sizes, rush))

    shop.sql("INSERT INTO orders VALUES (7, 'ada@example.com', 0)")
    return calls


BILL = ("enqueue", "shop:jobs", "bill", "zip_code=10115", "total=1.10")


def test_enqueue_reads_values_as_the_task_is_annotated(cli, shop, calls):
    options = ("--column", "tenant_id=3", "--priority", 5, "--unique", "key")
    first = cli.json(*BILL, "order=7", "sizes=[1,2]", "rush=True", *options)
    again = cli.json(*BILL, "--payload", "-", *options, input='{"order": 7, "sizes": []}')
    assert (first, again) == ({"id": 1, "duplicate": False}, {"id": 1, "duplicate": True})
    shop.work()
    assert calls == [(7, "10115", Decimal("1.10"), [1, 2], True)]
    assert (shop.get(1).tenant_id, shop.get(1).priority) == (3, 5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["order=8", "sizes=[]"], "names a row that does not exist"),
        (["order=x", "sizes=[]"], "takes an id"),
        (["order=7"], "'sizes' of task 'bill' is missing"),
        (["order=7", "sizes=big"], "does not fit its annotation"),
        (["7"], "Expected NAME=VALUE"),
        (["--payload", "{'order': 7}"], "not JSON"),
        (["--run-at", "2030-01-01 09:00"], "which time zone"),
        (["--run-at", "tomorrow"], "not a time such as 2030"),
    ],
)
def test_enqueue_refuses_what_the_handler_could_not_run(cli, shop, calls, words, message):
    assert message in cli.error(*BILL, *words)
    assert shop.counts() == {}


def test_enqueue_suggests_the_task(cli, calls):
    assert "Did you mean bill?" in cli.error("enqueue", "shop:jobs", "Bil")


def test_rows_are_enqueued_shown_and_cancelled_by_key(cli, shop):
    with Session(shop.engine) as session, session.begin():
        session.add_all([Email(id=1), Email(id=2, region="us")])
    assert "nothing was enqueued" in cli.error("enqueue", "shop:emails", 1, 3, code=1)
    assert cli("enqueue", "shop:emails", 1, 2, "--delay", "5m").stdout == "Enqueued 2 rows.\n"
    assert cli.json("show", "shop:emails", 2)["columns"]["region"] == "us"
    cli("cancel", "shop:emails", "--column", "region=us", "--yes")
    assert shop.sql("SELECT queue_status FROM emails ORDER BY id") == ["pending", "cancelled"]


def test_workers_and_schedules(cli, shop):
    @shop.jobs.task(cron="0 3 * * *", timezone="Asia/Tokyo")
    def nightly(): ...

    assert cli("workers", "shop:jobs").stdout == "No workers.\n"
    assert "03:00:00" in cli("schedules", "shop:jobs").stdout
    with shop.jobs.worker(concurrency=3):
        wait_until(lambda: cli.json("workers", "shop:jobs"))
        assert "0/3" in cli("workers", "shop:jobs").stdout
        assert "1 worker alive" in cli("status", "shop:jobs").stdout


def test_a_workers_problems_are_listed(cli, shop):
    report_problem(shop, "its event loop is blocked")
    assert "unhealthy  its event loop is blocked" in cli("workers", "shop:jobs").stdout


def test_metrics_are_printed(cli, failed):
    line = 'sqla_queue_jobs{queue="mail",state="dead",table="jobs"} 2.0'
    assert line in cli("metrics", "shop").stdout.splitlines()
