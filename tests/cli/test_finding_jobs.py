"""Searching, paging through dead letters and retrying a flow, from the command line."""

import re

from sqla_queue.cli.commands import changes
from sqla_queue.queries import listing
from tests.dashboard.support import dead_jobs
from tests.monitoring.test_reading import add
from tests.support.flows import fan_in


def test_a_search_goes_on_until_its_time_is_up_and_says_how_to_resume(cli, shop, monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED", 20)
    payload = "jsonb_build_object('to', 'user' || n || '@example.com')"
    add(shop, 100, payload=payload, enqueued_at="now() - interval '3 days'")
    search = ("list", "shop:jobs", "--argument", "USER7@example.com")
    assert cli(*search, "--ids").output == "7\n"
    stopped = cli(*search, "--timeout", "0.001ms")
    assert stopped.stdout == ""
    assert "The search stopped at jobs enqueued 3d ago" in stopped.stderr
    [cursor] = re.findall(r"--cursor (\d+)", stopped.stderr)
    assert cli(*search, "--ids", "--cursor", cursor).output == "7\n"
    assert cli.error("discard", "shop:jobs", "--argument", "").endswith("--argument is empty")


def test_dead_letters_come_by_cause_a_page_at_a_time(cli, shop):
    dead_jobs(shop, *(f"answered {code} for cus_{n}" for n, code in enumerate([402, 402, 503])))
    first = cli("dead", "shop:jobs", "--limit", 1)
    assert re.search(r"Abort: answered 402 for # +cus_[01], cus_[01]", first.stdout)
    assert first.stderr == "1 more group: add --offset 1\n"
    [group] = cli.json("dead", "shop:jobs", "--offset", 1)
    cli("retry", "shop:jobs", "--error-pattern", group["error_pattern"])
    assert shop.counts() == {"pending": 1, "dead": 2}


def test_a_whole_flow_is_retried(cli, shop, monkeypatch):
    monkeypatch.setattr(changes, "BATCH", 1)
    flow, other = fan_in(shop, 3, dead={1}), fan_in(shop, 1, dead={0})
    flow.mend()
    assert cli("retry", "shop:jobs", "--flow", flow.child).stdout == "Retried 3 jobs.\n"
    shop.work()
    assert [shop.get(each.last).status for each in (flow, other)] == ["done", "dead"]
    assert "takes a whole number" in cli.error("retry", "shop:jobs", "--flow", "x")


def test_large_arguments_are_found_and_printed_as_stored(cli, shop):
    @shop.jobs.task
    def send(html: str, api_key: str): ...

    stored = {"html": "word " * 2_000 + "needle", "api_key": "hunter2"}
    job = shop.enqueue(send, **stored)
    for _ in ("live", "finished"):
        [found] = cli.json("list", "shop:jobs", "--argument", "NEEDLE")
        assert found["payload"] == cli.json("show", "shop:jobs", job)["payload"] == stored
        assert re.search("needle.*hunter2", cli("show", "shop:jobs", job).stdout, re.DOTALL)
        assert cli.json("list", "shop:jobs", "--argument", "hunter2") == []
        shop.work()
