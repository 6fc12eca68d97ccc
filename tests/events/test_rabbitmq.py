"""The relay against conda-forge's RabbitMQ, started here."""

import json
import logging
from contextlib import closing, contextmanager

import pika
import pytest

from perf.brokers import RabbitMQServer, rabbitmq_path
from sqla_queue import BrokerError, Message, RabbitMQ
from tests.events.streams import check_stream, done, publish_stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with RabbitMQServer(rabbitmq_path()) as server:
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


def message(type_, number=1):
    return Message(f"jobs:{number}", type_, None, b"{}", {})


def test_an_event_arrives_through_an_exchange_with_its_properties(app, address, broker):
    with channel_to(address) as channel:
        channel.queue_bind("numbers", "amq.topic", "eu.order.*")
    app.jobs.on_enqueue(lambda task, queue, headers: headers.update(trace="t"))
    topic = app.jobs.topic("order.paid")
    topic.relay(RabbitMQ(address, exchange="amq.topic", routing_key=lambda m: f"eu.{m.type}"))
    with app.Session.begin() as session:
        session.publish(topic, {"name": "Zoë"}, key=7)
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
    assert "no queue for routing key 'nowhere'" in str(unroutable)
    assert isinstance(too_long, pika.exceptions.ShortStringTooLong)
    assert "may be full" in str(rejected)
    assert [message_id for message_id, _ in received(address)] == ["jobs:0", "jobs:4"]
    with closing(RabbitMQ(address, mandatory=False)) as dropping:
        assert dropping.send([message("nowhere")]) == [None]


def test_a_missing_exchange_is_named_and_then_found(address, broker):
    with closing(RabbitMQ(address, exchange="late")) as late:
        with pytest.raises(BrokerError, match="no exchange 'late'"):
            late.send([message("numbers")])
        with channel_to(address) as channel:
            channel.exchange_declare("late", "fanout")
            channel.queue_bind("numbers", "late")
        assert late.send([message("numbers")]) == [None]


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
