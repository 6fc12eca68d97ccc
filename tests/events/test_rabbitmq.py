"""The relay against conda-forge's RabbitMQ, started here."""

import json
import logging
from collections import Counter
from contextlib import closing, contextmanager, suppress

import pika
import psutil
import pytest

from perf.brokers import RabbitMQServer, rabbitmq_path
from sqla_queue import BrokerError, Message, RabbitMQ
from tests.events.streams import check_stream, done, publish_stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with RabbitMQServer(rabbitmq_path(), "max_message_size = 100000") as server:
        yield server


@pytest.fixture
def address(server):
    return server.url.render_as_string(hide_password=False)


@pytest.fixture
def broker(address):
    """A broker with an empty queue called "numbers"."""
    with channel_to(address) as channel:
        channel.queue_delete("numbers")
        channel.queue_declare("numbers", durable=True)
    with closing(RabbitMQ(address)) as broker:
        yield broker
    wait_until(lambda: not sockets_to(address))


@contextmanager
def channel_to(address):
    with pika.BlockingConnection(pika.URLParameters(address)) as connection:
        yield connection.channel()


def take_all(address, queue="numbers"):
    with channel_to(address) as channel:
        waiting = channel.queue_declare(queue, passive=True).method.message_count
        deliveries = channel.consume(queue, auto_ack=True)
        return [next(deliveries)[1:] for _ in range(waiting)]


def received(address):
    return [(properties.message_id, body) for properties, body in take_all(address)]


def sockets_to(address):
    port = pika.URLParameters(address).port
    return {c.laddr for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port}


def message(type_, number=1):
    return Message(f"jobs:{number}", type_, None, b"{}", {})


def test_an_event_arrives_through_an_exchange_with_its_properties(app, address, broker):
    with channel_to(address) as channel:
        channel.queue_bind("numbers", "amq.topic", "eu.order.*")
    app.jobs.on_enqueue(lambda task, queue, headers: headers.update(trace="t"))
    topic = app.jobs.topic("order.paid")
    relayed = RabbitMQ(address, exchange="amq.topic", routing_key=lambda m: f"eu.{m.type}")
    topic.relay(relayed)
    with app.Session.begin() as session:
        session.publish(topic, {"name": "Zoë"}, key=7)
    with closing(relayed):
        app.work()

    ((properties, body),) = take_all(address)
    assert json.loads(body) == {"name": "Zoë"}
    assert (properties.message_id, properties.type) == ("jobs:1", "order.paid")
    assert (properties.delivery_mode, properties.headers) == (2, {"trace": "t", "key": "7"})
    assert app.counts() == {"done": 1}


def test_only_the_messages_that_no_queue_took_are_refused(address, broker):
    with channel_to(address) as channel:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        channel.queue_declare("full", durable=True, arguments=full)
    types = ["numbers", "nowhere", "x" * 300, "full", "numbers"]
    first, unroutable, too_long, rejected, last = broker.send(list(map(message, types, range(5))))

    assert (first, last) == (None, None)
    assert "routing key 'nowhere' on exchange '': no queue" in str(unroutable)
    assert "300 bytes, over RabbitMQ's 255" in str(too_long)
    assert "may be full" in str(rejected)
    assert [message_id for message_id, _ in received(address)] == ["jobs:0", "jobs:4"]
    with closing(RabbitMQ(address, mandatory=False)) as dropping:
        assert dropping.send([message("nowhere")]) == [None]


def test_a_missing_exchange_is_named_and_then_found(address, broker):
    with closing(RabbitMQ(address, exchange="late")) as late:
        used = set()
        for _ in range(3):
            with pytest.raises(BrokerError, match="no exchange 'late'"):
                late.send([message("numbers")])
            used |= sockets_to(address)
        assert len(used) == 1
        with channel_to(address) as channel:
            channel.exchange_declare("late", "fanout")
            channel.queue_bind("numbers", "late")
        assert late.send([message("numbers")]) == [None]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"to": "secret"}, "routing key 'secret' on exchange 'amq.topic': ACCESS_REFUSED"),
        ({"text": "x" * 200_000}, "PRECONDITION_FAILED - message size 200"),
    ],
    ids=["403", "406"],
)
def test_a_message_that_closes_the_channel_holds_back_its_own_key_alone(
    app, server, address, broker, bad, cause
):
    server.control("set_topic_permissions", "perf", "amq.topic", "^(?!secret)", ".*")
    with channel_to(address) as channel:
        channel.queue_bind("numbers", "amq.topic", "#")
    relayed = RabbitMQ(
        address, exchange="amq.topic", routing_key=lambda m: json.loads(m.body).get("to", "all")
    )
    topic = app.jobs.topic("numbers", key=lambda event: event["n"] % 50)
    topic.relay(relayed)
    with app.Session.begin() as session:
        for n in range(200):
            session.publish(topic, {"n": n, **(bad if n == 40 else {})})
    with closing(relayed), app.jobs.worker():
        used = wait_until(lambda: sockets_to(address))
        wait_until(lambda: done(app) == 196)
        assert sockets_to(address) == used
    assert cause in app.sql("SELECT last_error FROM jobs ORDER BY id")[0]

    copies = Counter(json.loads(body)["n"] for _, body in received(address))
    assert max(copies.values()) <= 2
    for key in range(50):
        expected = [] if key == 40 else list(range(key, 200, 50))
        assert [n for n in copies if n % 50 == key] == expected


def test_a_memory_alarm_costs_one_connection(server, address, broker):
    server.control("set_vm_memory_high_watermark", "absolute", "1MB")
    with closing(RabbitMQ(address, timeout=2)) as blocked:
        try:
            wait_until(lambda: "memory" in server.control("eval", "rabbit_alarm:get_alarms()."))
            for _ in range(4):
                with pytest.raises(BrokerError, match="blocks publishers: low on memory"):
                    blocked.send([message("numbers", n) for n in range(3)])
            assert server.control("list_connections", "state").split() == ["blocked"]
        finally:
            server.control("set_vm_memory_high_watermark", "0.6")

        def is_sent():
            with suppress(BrokerError):
                return blocked.send([message("numbers", 9)]) == [None]

        wait_until(is_sent)
    assert [name for name, _ in received(address)] == ["jobs:0", "jobs:1", "jobs:2", "jobs:9"]


def test_a_frozen_broker_is_left_no_connections(address, broker):
    port = pika.URLParameters(address).port
    (node,) = (
        each
        for each in psutil.Process().children(recursive=True)
        if any(c.laddr.port == port and not c.raddr for c in each.net_connections())
    )
    with closing(RabbitMQ(address, timeout=2)) as frozen:
        assert frozen.send([message("numbers")]) == [None]
        node.suspend()
        try:
            assert "no confirmation came" in str(frozen.send([message("numbers")])[0])
            for _ in range(2):
                with pytest.raises(BrokerError, match="did not answer within 2 s"):
                    frozen.send([message("numbers")])
                wait_until(lambda: not sockets_to(address))
        finally:
            node.resume()
        assert frozen.send([message("numbers")]) == [None]


def test_a_wrong_password_is_reported_and_not_shown(server, caplog):
    caplog.set_level(logging.INFO)
    wrong = server.url.set(password="open-sesame").render_as_string(hide_password=False)
    with pytest.raises(BrokerError, match="ACCESS_REFUSED") as raised:
        RabbitMQ(wrong).send([message("numbers")])
    assert "open-sesame" not in f"{raised.value} {caplog.text}"


def test_killing_the_broker_mid_stream_loses_nothing(app, server, address, broker):
    publish_stream(app, broker, 3_000)
    with app.jobs.worker():
        wait_until(lambda: done(app) >= 200)
        server.kill()
        wait_until(lambda: app.sql("SELECT id FROM jobs WHERE last_error LIKE '%RabbitMQ%'"))
        server.start()
        wait_until(lambda: done(app) == 3_000)
    check_stream(received(address), 3_000)


def test_killing_the_relay_mid_stream_loses_nothing(app, address, broker, relay_process):
    publish_stream(app, broker, 3_000)
    for _ in range(3):
        goal, relay = done(app) + 200, relay_process(f"RabbitMQ({address!r})")
        wait_until(lambda goal=goal: done(app) >= goal)
        relay.kill()
        relay.wait()
    assert done(app) < 3_000
    with app.jobs.worker():
        wait_until(lambda: done(app) == 3_000)
    check_stream(received(address), 3_000)
