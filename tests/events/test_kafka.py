"""The relay against librdkafka's test cluster, which speaks Kafka's protocol on loopback."""

import json
import signal
import socket
import subprocess
from contextlib import closing

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from sqla_queue import BrokerError, Kafka, Message
from tests.events.streams import check_stream, done, publish_stream
from tests.support.waiting import PATIENCE, wait_until

CLUSTER = """
import sys
from confluent_kafka import Producer

host = Producer({"test.mock.num.brokers": 3, "log_level": 3})
print(",".join(f"{b.host}:{b.port}" for b in host.list_topics().brokers.values()), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(spawn):
    process = spawn("-c", CLUSTER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.servers = process.stdout.readline().strip()
    return process


def take_all(cluster, topic="numbers"):
    with closing(Consumer({"bootstrap.servers": cluster.servers, "group.id": "test"})) as consumer:
        numbers = consumer.list_topics(topic).topics[topic].partitions
        partitions = [TopicPartition(topic, number, OFFSET_BEGINNING) for number in numbers]
        count = sum(consumer.get_watermark_offsets(each)[1] for each in partitions)
        consumer.assign(partitions)
        return consumer.consume(count, PATIENCE)


def received(cluster):
    return [(dict(each.headers())["id"], each.value()) for each in take_all(cluster)]


def test_an_event_arrives_with_its_key_and_headers(app, cluster):
    topic = app.jobs.topic("order.paid")
    topic.relay(Kafka(cluster.servers, topic="orders"))
    with app.Session.begin() as session:
        session.publish(topic, {"name": "Zoë"}, key=7)
    app.work()

    (record,) = take_all(cluster, "orders")
    assert (record.key(), json.loads(record.value())) == (b"7", {"name": "Zoë"})
    assert dict(record.headers()) == {"id": b"jobs:1", "type": b"order.paid"}
    assert app.counts() == {"done": 1}


def test_a_message_that_is_too_large_is_refused_alone(cluster):
    bodies = [b"1", b"2" * 2_000, b"3"]
    messages = [Message(f"jobs:{n}", "numbers", "k", body, {}) for n, body in enumerate(bodies)]
    settings = {"bootstrap.servers": cluster.servers, "message.max.bytes": 1_000}
    with closing(Kafka(settings)) as broker:
        first, large, last = broker.send(messages)
    assert (first, last) == (None, None)
    assert "bytes for topic 'numbers'" in str(large)
    assert "too large" in str(large)


@pytest.mark.parametrize("event", [[1] * 340_000, "x" * 1_040_000], ids=["list", "text"])
def test_a_large_event_that_kafka_takes_is_sent(app, cluster, event):
    (topic := app.jobs.topic("numbers")).relay(Kafka(cluster.servers))
    with app.Session.begin() as session:
        session.publish(topic, event)
    app.work()
    assert app.counts() == {"done": 1}
    assert [json.loads(body) for _, body in received(cluster)] == [event]


@pytest.mark.slow
def test_a_missing_topic_is_named_and_then_found(cluster):
    lost, fine = (Message(name, name, None, b"1", {}) for name in ("late", "numbers"))
    Producer({"bootstrap.servers": cluster.servers}).list_topics("numbers")  # which creates it
    settings = {"bootstrap.servers": cluster.servers, "allow.auto.create.topics": False}
    with closing(Kafka(settings)) as broker:
        for _ in range(2):
            missing, sent = broker.send([lost, fine])
            assert sent is None
            assert "topic 'late'" in str(missing)
            assert "unknown topic" in str(missing).lower()
        Producer({"bootstrap.servers": cluster.servers}).list_topics("late")
        wait_until(lambda: broker.send([lost]) == [None])


@pytest.mark.slow
def test_an_unreachable_cluster_gives_the_reason_and_costs_one_producer():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with closing(Kafka(f"127.0.0.1:{deaf.getsockname()[1]}", timeout=1)) as broker:
            producer = broker._producer()
            for _ in range(2):
                with pytest.raises(BrokerError, match="Connection refused"):
                    broker.send([Message("jobs:1", "numbers", None, b"1", {})])
            assert broker._producer() is producer


@pytest.mark.slow
def test_a_cluster_that_freezes_mid_stream_loses_nothing(app, cluster):
    publish_stream(app, Kafka(cluster.servers, timeout=2), 2_000)
    with app.jobs.worker():
        wait_until(lambda: done(app) >= 200)
        cluster.send_signal(signal.SIGSTOP)
        wait_until(lambda: app.sql("SELECT id FROM jobs WHERE last_error LIKE '%Kafka%'"))
        cluster.send_signal(signal.SIGCONT)
        wait_until(lambda: done(app) == 2_000)
    check_stream(received(cluster), 2_000)


@pytest.mark.slow
def test_killing_the_relay_mid_stream_loses_nothing(app, cluster, relay_process):
    publish_stream(app, Kafka(cluster.servers), 3_000)
    relay = relay_process(f"Kafka({cluster.servers!r})")
    wait_until(lambda: done(app) >= 200)
    relay.kill()
    relay.wait()
    assert done(app) < 3_000
    with app.jobs.worker():
        wait_until(lambda: done(app) == 3_000)
    check_stream(received(cluster), 3_000)
