import threading
from contextlib import contextmanager

import pytest

from sqla_queue.events import backlogs
from sqla_queue.queries import sampling


@contextmanager
def repeating(shop, channel, payload):
    """Notify again and again, as nothing tells when the command has begun to listen."""
    stop = threading.Event()

    def send():
        while not stop.wait(0.02):
            shop.sql("SELECT pg_notify(:channel, :payload)", channel=channel, payload=payload)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        stop.set()
        sender.join()


@pytest.fixture
def paid(shop):
    topic = shop.jobs.topic("order.paid", int)
    topic.subscriber(group="mail")(lambda event: None)
    with shop.Session.begin() as session:
        session.publish(topic, 1)
        session.publish(topic, 2)
    return topic


def test_listen_prints_events(cli, shop):
    with repeating(shop, "orders", '{"id": 1}'):
        printed = cli("listen", "shop:jobs", "other", "orders", "--limit", 2).stdout
        found = cli.json("listen", "orders", "--limit", 1, env={"SQLA_QUEUE_APP": "shop:jobs"})
    assert printed == 'orders {"id":1}\n' * 2
    assert found == {"channel": "orders", "payload": {"id": 1}, "missed": False}


def test_listen_takes_several_channels_of_a_configured_application_that_prints(cli, shop, tmp_path):
    (tmp_path / "chatty.py").write_text("from shop import jobs\nprint('Starting')")
    configured = {"SQLA_QUEUE_APP": "chatty:jobs"}
    with repeating(shop, "orders", "1"):
        found = cli.json("listen", "orders", "payments", "--limit", 1, env=configured)
    assert found["payload"] == 1
    assert "Name a channel" in cli.error("listen", "shop:jobs", env=configured)


def test_listen_spells_out_control_characters(cli, shop):
    with repeating(shop, "orders", "\x1b[2J\nnext"):
        printed = cli("listen", "shop:jobs", "orders", "--limit", 1).stdout
    assert printed == "orders \\x1b[2J\\nnext\n"


def test_listen_fails_on_silence_and_on_a_bad_channel(cli, shop):
    assert "No event" in cli("listen", "shop:jobs", "orders", "--timeout", 0.05, code=1).stderr
    assert "64 bytes" in cli.error("listen", "shop:jobs", "x" * 64)


def test_groups_are_listed_with_their_lag(cli, shop, paid):
    [mail] = cli.json("groups", "shop:jobs")
    assert (mail["group"], mail["backlog"], mail["is_registered"]) == ("mail", 2, False)
    assert mail["lag"] > 0
    assert "no worker yet" in cli("groups", "shop:jobs").stdout
    shop.work()
    row = cli("groups", "shop:jobs").stdout.splitlines()[-1]
    assert row.split() == ["order.paid", "mail", "default", "0", "0"]


def test_removing_a_group_asks_before_dropping_its_jobs(cli, shop, paid):
    remove = ("groups", "shop:jobs", "--remove", "order.paid")
    assert "It has mail" in cli.error(*remove, "mial")
    assert "drop its 2 jobs. Pass --yes" in cli.error(*remove, "mail")
    assert shop.counts() == {"pending": 2}
    assert cli.json(*remove, "mail", "--yes")["dropped"] == 2
    assert "no consumer groups" in cli("groups", "shop:jobs").stdout


def test_a_group_in_a_large_table_is_estimated_and_never_removed_unasked(cli, shop, monkeypatch):
    shop.jobs.topic("order.paid").subscriber(group="mail")(lambda event: None)
    shop.sql("INSERT INTO jobs (task) SELECT 'other' FROM generate_series(1, 2000)")
    monkeypatch.setattr(backlogs, "EXACT_UP_TO", 10)
    monkeypatch.setattr(sampling, "SAMPLED_BLOCKS", 2)
    assert "~0" in cli("groups", "shop:jobs").stdout
    assert "Pass --yes" in cli.error("groups", "shop:jobs", "--remove", "order.paid", "mail")
