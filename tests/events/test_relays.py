"""What holds for any broker, shown with one that keeps its messages in a list."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from uuid import UUID

import pytest

from sqla_queue import ArgumentError, Broker, DefinitionError, Kafka, RabbitMQ
from sqla_queue.events.sending import MOST_ERRORS_IN_A_ROW
from tests.support.waiting import wait_until


class Shelf(Broker):
    def __init__(self):
        self.messages = []
        self.is_down = False
        self.refuses = lambda message: False
        self.calls = 0

    def send(self, messages):
        self.calls += 1
        if self.is_down:
            raise ConnectionError("nobody at amqp://ada:hunter2@broker")
        refusals = [ValueError("not that") if self.refuses(each) else None for each in messages]
        self.messages += [each for each, no in zip(messages, refusals, strict=True) if not no]
        return refusals

    def by_key(self):
        bodies = defaultdict(list)
        for each in self.messages:
            bodies[each.key].append(json.loads(each.body))
        return bodies


class Loop(Broker):
    """Sends message by message, and lets the first error out, as a first attempt at one does."""

    def __init__(self, error_for):
        self.error_for = error_for
        self.copies = Counter()
        self.calls = 0

    def send(self, messages):
        self.calls += 1
        for each in messages:
            if error := self.error_for(int(each.body)):
                raise error
            self.copies[int(each.body)] += 1
        return [None] * len(messages)


@pytest.fixture
def shelf():
    return Shelf()


def emit(app, topic, numbers):
    with app.Session.begin() as session:
        for number in numbers:
            session.publish(topic, number)


def test_a_topic_is_forwarded_in_batches_beside_its_subscribers(app, shelf):
    app.jobs.on_enqueue(lambda task, queue, headers: headers.update(trace="t"))
    topic, seen = app.jobs.topic("numbers", int), []
    topic.relay(shelf, size=10)
    topic.subscriber(group="local")(lambda event: seen.append(event))
    emit(app, topic, range(20))
    app.work(concurrency=1)

    ids = app.sql("SELECT id FROM jobs_history WHERE task = 'numbers:shelf' ORDER BY id")
    assert [each.id for each in shelf.messages] == [f"jobs:{job_id}" for job_id in ids]
    assert shelf.by_key() == {None: seen} == {None: list(range(20))}
    assert (shelf.messages[0].type, shelf.messages[0].headers) == ("numbers", {"trace": "t"})
    assert shelf.calls == 2


def test_a_queue_is_forwarded_with_its_serial_keys_and_not_run(app, shelf):
    ran = []

    @app.jobs.task(queue="out")
    def before(n: int):
        ran.append("before")

    app.jobs.relay("out", shelf)

    @app.jobs.task(queue="out")
    def after(token: UUID):
        ran.append("after")

    @app.jobs.task
    def local():
        ran.append("local")

    app.enqueue_many(before.using(serial=7), [{"n": n} for n in range(3)])
    app.enqueue(after, UUID(int=1))
    app.enqueue(local)
    app.work()

    assert ran == ["local"]
    assert shelf.by_key() == {
        "7": [{"n": n} for n in range(3)],
        None: [{"token": str(UUID(int=1))}],
    }
    assert {each.type for each in shelf.messages} == {"before", "after"}
    assert app.counts() == {"done": 5}


def test_a_job_is_forwarded_with_its_large_arguments_or_not_at_all(app, shelf):
    mail = app.jobs.task(name="mail", queue="out")(lambda body: None)
    app.jobs.relay("out", shelf)
    app.enqueue(mail, "x" * 5000)
    app.sql("INSERT INTO jobs (task, queue, payload) SELECT task, queue, payload FROM jobs")
    app.work()
    assert shelf.by_key() == {None: [{"body": "x" * 5000}]}
    assert app.counts() == {"done": 1, "dead": 1}


def test_an_outage_costs_no_attempts_and_no_order(app, shelf):
    @app.jobs.task(queue="out", max_attempts=1)
    def step(n: int): ...

    app.jobs.relay("out", shelf)
    shelf.is_down = True
    first, *_ = app.enqueue_many(step.using(serial="k"), [{"n": n} for n in range(4)])
    with app.jobs.worker():
        wait_until(lambda: shelf.calls >= 2)
        assert app.get(first).last_error == "ConnectionError: nobody at ***@broker"
        shelf.is_down = False
        wait_until(lambda: app.counts() == {"done": 4})
    assert shelf.by_key() == {"k": [{"n": n} for n in range(4)]}


def test_a_refused_message_holds_back_its_own_key_alone(app, shelf):
    topic = app.jobs.topic("numbers", int, key=lambda number: number % 2)
    topic.relay(shelf)
    shelf.refuses = lambda message: message.body == b"2"
    emit(app, topic, range(6))
    app.work()
    assert shelf.by_key() == {"0": [0], "1": [1, 3, 5]}
    assert app.sql("SELECT last_error FROM jobs ORDER BY id") == ["ValueError: not that", None]

    shelf.refuses = lambda message: False
    app.sql("UPDATE jobs SET run_at = now()")
    app.work()
    assert shelf.by_key()["0"] == [0, 2, 4]


@pytest.mark.parametrize("error", [ValueError("not 30"), ConnectionResetError("not 30")])
def test_an_error_that_one_message_causes_holds_back_its_own_key_alone(app, error):
    topic = app.jobs.topic("numbers", int, key=lambda number: number % 32)
    topic.relay(broker := Loop(lambda number: number == 30 and error))
    emit(app, topic, range(64))
    with app.jobs.worker(concurrency=1):
        wait_until(lambda: app.counts().get("done") == 62)
        assert set(range(64)) - set(broker.copies) == {30, 62}
        assert app.sql("SELECT last_error FROM jobs ORDER BY id")[0].endswith("Error: not 30")
        broker.error_for = lambda number: None
        wait_until(lambda: app.counts() == {"done": 64})
    assert list(broker.copies)[-2:] == [30, 62]
    assert max(broker.copies.values()) == 2


def test_a_message_that_failed_alone_no_longer_spoils_batches(app):
    topic = app.jobs.topic("numbers", int)
    topic.relay(broker := Loop(lambda number: number == 0 and ValueError()))
    emit(app, topic, [0])
    app.work()
    emit(app, topic, range(1, 10))
    app.sql("UPDATE jobs SET run_at = now() WHERE last_error IS NOT NULL")
    app.work(concurrency=1)
    assert broker.copies == dict.fromkeys(range(1, 10), 1)
    assert app.counts()["done"] == 9


def test_many_bad_messages_in_front_do_not_pass_for_an_outage_for_ever(app):
    topic = app.jobs.topic("numbers", int)
    topic.relay(broker := Loop(lambda number: number < 50 and ValueError()))
    emit(app, topic, range(55))
    with app.jobs.worker(concurrency=1):
        wait_until(lambda: app.counts().get("done") == 5)
    assert set(broker.copies) == set(range(50, 55))


@pytest.mark.parametrize(
    ("error", "calls"), [(ConnectionError(), 2), (RuntimeError("503"), 1 + MOST_ERRORS_IN_A_ROW)]
)
def test_a_broker_that_is_down_is_not_tried_with_every_message(app, monkeypatch, error, calls):
    monkeypatch.setattr("sqla_queue.events.relay._OUTAGE_BACKOFF", lambda _: 3_600)
    topic = app.jobs.topic("numbers", int)
    topic.relay(broker := Loop(lambda number: error))
    emit(app, topic, range(100))
    app.work(concurrency=1)
    assert broker.calls == calls
    assert app.sql("SELECT count(last_error) FROM jobs") == [100]


def test_a_send_that_returns_nothing_is_explained(app, shelf):
    shelf.send = lambda messages: None
    (topic := app.jobs.topic("numbers", int)).relay(shelf)
    emit(app, topic, [1])
    app.work()
    assert "Shelf.send() must return a list" in app.sql("SELECT last_error FROM jobs")[0]


@pytest.mark.parametrize(
    ("broker", "name", "size", "headers", "complaint"),
    [
        (lambda: Kafka({}), "big", 1_048_500, {}, r"takes 1,048,6\d\d bytes, over Kafka's"),
        (lambda: Kafka({"message.max.bytes": "1000"}), "big", 1_000, {}, "over Kafka's 1,000"),
        (lambda: Kafka({}), "order paid", 1, {}, "no topic called 'order paid'"),
        (lambda: Kafka({}), "fine", 1, {"tenant": 7}, "header 'tenant' to 7"),
        (lambda: RabbitMQ("amqp://x"), "é" * 130, 1, {}, "260 bytes, over RabbitMQ's 255"),
        (lambda: RabbitMQ("amqp://x"), "fine", 1, {"h": "x" * 140_000}, "headers take 140,"),
        (lambda: RabbitMQ("amqp://x"), "fine", 1, {"CC": "me"}, "CC and BCC"),
    ],
)
def test_what_can_never_be_sent_is_refused_at_the_call(app, broker, name, size, headers, complaint):
    app.jobs.on_enqueue(lambda task, queue, given: given.update(headers))
    (topic := app.jobs.topic(name)).relay(broker())
    task = app.jobs.task(name=name, queue="out")(lambda text: None).using(priority=1)
    app.jobs.relay("out", broker())
    text = "x" * size
    with app.Session.begin() as session:
        for call in (
            lambda: session.publish(topic, text),
            lambda: session.enqueue(task, text),
            lambda: session.enqueue_many(task, [{"text": text}]),
        ):
            with pytest.raises(ArgumentError, match=f"cannot be relayed: .*{complaint}"):
                call()
    assert app.counts() == {}


async def test_an_async_application_relays_too(app, async_app, shelf):
    @async_app.jobs.task(queue="out")
    async def step(n: int): ...

    async_app.jobs.relay("out", shelf)
    async with async_app.Session.begin() as session:
        session.enqueue(step.using(serial="k"), 1)
    async with async_app.jobs.worker(burst=True):
        pass
    assert shelf.by_key() == {"k": [{"n": 1}]}


def test_bad_relays_are_refused_without_showing_a_password(app, shelf):
    app.jobs.relay("out", shelf)
    for mistake, message in [
        (lambda: app.jobs.relay("out", shelf), "has a relay already"),
        (lambda: app.jobs.relay("other", "amqp://me:secret@localhost"), r"RabbitMQ\(url\)"),
        (lambda: RabbitMQ("amqp://me:secret/x@localhost"), "percent-encoded"),
        (lambda: RabbitMQ("me:secret@localhost"), "needs a URL"),
        (lambda: Kafka({"acks": 1, "sasl.password": "secret"}), "Leave acks out"),
        (lambda: Kafka({"enable.idempotence": False}), "Leave enable.idempotence out"),
    ]:
        with pytest.raises(DefinitionError, match=message) as raised:
            mistake()
        assert "secret" not in f"{raised.value} {raised.value.__context__}"


def test_a_missing_client_library_names_its_extra():
    code = "import sys; sys.modules['pika'] = None; import sqla_queue; sqla_queue.RabbitMQ('')"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'sqla-queue[rabbitmq]'" in run.stderr
