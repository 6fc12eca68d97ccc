"""`show`, `send` and `retry --from-step` on jobs with steps."""

import re
from dataclasses import dataclass

import pytest

from sqla_queue import Abort, Context


@dataclass
class Approval:
    by: str
    level: int = 0


def echo(value):
    return value


@pytest.fixture
def checkout(shop):
    @shop.jobs.task
    def checkout(ctx: Context):
        ctx.step("charge", echo, {"cents": 5})
        approval = ctx.wait_for("approved", Approval, timeout=3 * 86400)
        return [approval.by, approval.level]

    return checkout


def shown(cli, job_id):
    return re.sub(" +", " ", cli("show", "shop:jobs", job_id).stdout)


def test_show_lists_the_steps_and_the_message_that_a_job_waits_for(cli, shop, checkout):
    job_id = shop.enqueue(checkout)
    assert "Step" not in shown(cli, job_id)
    shop.work()
    text = shown(cli, job_id)
    assert re.search(r"Waits for a message 'approved', which times out in (3d|2d 23h)", text)
    assert re.search(r'charge step done .* {"cents": 5} ?\napproved wait_for waiting', text)
    document = cli.json("show", "shop:jobs", job_id)
    assert [step["name"] for step in document["steps"]] == ["charge", "approved"]
    assert document["waits_for"] == document["steps"][1]


def test_show_names_a_sleep_and_children(cli, shop):
    elsewhere = shop.jobs.task(name="elsewhere")(echo).using(delay=3600)

    @shop.jobs.task
    def wait(ctx: Context, for_children: bool):
        if for_children:
            ctx.map("labels", elsewhere, [{"value": n} for n in range(12)])
        ctx.sleep("cool off", 3600)

    sleeper, parent = shop.enqueue(wait, False), shop.enqueue(wait, True)
    shop.work()
    assert "Waits for the end of the sleep 'cool off', in " in shown(cli, sleeper)
    assert re.search(r"children of 'labels': jobs 3, 4, .* 12 and 2 more", shown(cli, parent))


def test_show_keeps_text_as_text_masks_passwords_and_shortens_long_jobs(cli, shop):
    def connect():
        raise Abort("No route to amqp://ada:hunter2@broker")

    @shop.jobs.task
    def odd(ctx: Context):
        ctx.step("[bold]ünï", echo, "\x1b[2J\x9b[red]" + "x" * 1000)
        for n in range(58):
            ctx.step("lap", echo, n)
        ctx.step("connect", connect)

    job_id = shop.enqueue(odd)
    shop.work()
    text = shown(cli, job_id)
    assert "[bold]ünï step done" in text
    assert r"\u001b[2J\x9b[red]x" in text
    assert "x" * 300 not in text
    assert re.search(r"lap #9 .*\n\.\.\. 10 more steps.*\nlap #20 ", text)
    assert re.search(r"connect step failed .*ada:\*\*\*@broker", text)
    assert "hunter2" not in text + cli("show", "shop:jobs", job_id, "--json").stdout


@pytest.mark.parametrize(
    ("words", "stdin"),
    [
        (["by=ops", "level=2"], None),
        (['{"by": "ops", "level": 2}'], None),
        (["-"], '{"by": "ops",\n"level": 2}\n'),
    ],
)
def test_send_wakes_a_job_with_the_message(cli, shop, checkout, words, stdin):
    job_id = shop.enqueue(checkout)
    shop.work()
    sent = cli("send", "shop:jobs", "approved", *words, "--to", job_id, input=stdin)
    assert sent.output == "Sent 'approved' to 1 job.\n"
    shop.work()
    assert shop.get(job_id).result == ["ops", 2]


def test_a_message_is_json_or_else_text(cli, shop):
    typed = [[], ["7"], ['"7"'], ["go on"], ["NaN"], ["[1]"]]

    @shop.jobs.task
    def collect(ctx: Context):
        return [ctx.wait_for("word", object, timeout=60) for _ in typed]

    job_id = shop.enqueue(collect)
    for words in typed:
        cli("send", "shop:jobs", "word", *words, "--to", job_id, "--to", job_id)
    shop.work()
    assert shop.get(job_id).result == [None, 7, "7", "go on", "NaN", [1]]


def test_send_by_filter_asks_first_and_reaches_only_those_jobs(cli, shop, checkout):
    shop.enqueue_many(checkout, [{}] * 2)
    shop.sql("INSERT INTO jobs (task) VALUES ('other')")
    words = ("send", "shop:jobs", "approved", "by=ops", "--task", checkout.name)
    assert "send 'approved' to 2 jobs. Pass --yes" in cli.error(*words)
    assert shop.sql("SELECT job_id FROM jobs_messages") == []
    assert cli.json(*words, "--yes") == {"count": 2, "skipped": {}}
    assert sorted(shop.sql("SELECT job_id FROM jobs_messages")) == [1, 2]


def test_send_says_whom_it_missed_and_notices_a_typo(cli, shop, checkout):
    waiting, cancelled = shop.enqueue(checkout), shop.enqueue(checkout)
    shop.work()
    cli("cancel", "shop:jobs", cancelled)
    receivers = (f"--to={each}" for each in (waiting, cancelled, 99))
    sent = cli("send", "shop:jobs", "aproved", *receivers, code=1)
    assert sent.stdout == "Sent 'aproved' to 1 job.\n"
    assert sent.stderr.splitlines() == [
        f"Warning: Job {waiting} waits for 'approved', not for 'aproved'",
        f"Error: Job {cancelled} is cancelled",
        "Error: Job 99 does not exist",
    ]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["shop:jobs", "--to=1"], "Name the message"),
        (["shop:jobs", "approved"], "with --to or a filter"),
        (["shop:jobs", "1", "approved"], "with --to or a filter"),
        (["shop:jobs", "approved", "{by: ops}", "--to=1"], "is not JSON"),
        (["shop:jobs", "approved", "go", "on", "--to=1"], "Expected NAME=VALUE"),
        (["shop:jobs", "", "--to=1"], "name"),
        (["shop:jobs", "approved", r'"\u0000"', "--to=1"], "NUL"),
        (["shop:emails", "approved", "--to=1"], "JobQueue"),
    ],
)
def test_a_mistaken_send_sends_nothing(cli, shop, checkout, words, problem):
    shop.enqueue(checkout)
    assert problem in cli.error("send", *words)
    assert shop.sql("SELECT job_id FROM jobs_messages") == []


def test_retry_goes_on_from_the_failed_step_or_from_the_one_named(cli, shop):
    calls = []

    @shop.jobs.task
    def pipeline(ctx: Context):
        for name in ("fetch", "parse", "store"):
            ctx.step(name, calls.append, name)
        raise Abort("Not yet")

    job_id = shop.enqueue(pipeline)
    shop.work()
    assert "It has 'fetch', 'parse'" in cli.error("retry", "shop:jobs", job_id, "--from-step=prase")
    cli("retry", "shop:jobs", job_id, "--from-step=fetch", "--dry-run")
    cli("retry", "shop:jobs", job_id)
    shop.work()
    assert calls == ["fetch", "parse", "store"]
    words = ("retry", "shop:jobs", "--all", "--from-step=parse")
    assert "Pass --yes" in cli.error(*words)
    assert cli.json(*words, "--yes")["count"] == 1
    shop.work()
    assert calls[3:] == ["parse", "store"]
