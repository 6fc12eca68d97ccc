"""Relaying to Kafka, with an idempotent producer that waits for all in-sync replicas."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sqla_queue import options as check
from sqla_queue.durations import Duration
from sqla_queue.errors import DefinitionError
from sqla_queue.events.broker import (
    DEFAULT_TIMEOUT,
    Broker,
    BrokerError,
    Destination,
    Message,
    SharedRefusal,
    Unavailable,
    choose,
    raise_if_unavailable,
)
from sqla_queue.extras import needs_extra
from sqla_queue.loggers import get_logger

logger = get_logger("sqla_queue.events.kafka")

_POLL = 0.01
_LONGEST_PROBE = 2.0
_TOPIC_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_DEFAULT_MAX_SIZE = 1_048_588
"""What a Kafka broker takes by default. Its client's own default is lower."""
_RECORD_OVERHEAD, _HEADER_OVERHEAD = 80, 4
# A broker gives these errors to all the records that it got for a partition in one request.
_SHARED_ERRORS = (
    "MSG_SIZE_TOO_LARGE",
    "RECORD_LIST_TOO_LARGE",
    "INVALID_MSG",
    "INVALID_RECORD",
    "_INVALID_DIFFERENT_RECORD",
)
# The only values allowed for these settings. With others, Kafka could report a message as stored
# and still lose it, or never report it.
_REQUIRED = {
    "enable.idempotence": ("true",),
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "delivery.report.only.error": ("false",),
    "transactional.id": (),
}


class Kafka(Broker):
    """`config` is the bootstrap servers, or all of confluent-kafka's producer settings.

    The Kafka topic is by default the topic's or the task's name.
    """

    def __init__(
        self,
        config: str | Mapping[str, Any],
        *,
        topic: Destination = None,
        timeout: Duration = DEFAULT_TIMEOUT,
    ) -> None:
        with needs_extra("kafka"):
            import confluent_kafka
        self._kafka: Any = confluent_kafka
        given = {"bootstrap.servers": config} if isinstance(config, str) else dict(config)
        for name, allowed in _REQUIRED.items():
            if name in given and str(given[name]).lower() not in allowed:
                raise DefinitionError(
                    f"Leave {name} out: a relay must learn that Kafka has stored each message"
                )
        self._trouble = _Trouble()
        self._timeout = check.seconds(timeout, "timeout", positive=True)
        self._config: dict[str, Any] = {
            "message.timeout.ms": round(1000 * self._timeout),
            "message.max.bytes": _DEFAULT_MAX_SIZE,
            # The producer would wait 30 s for a missing topic, and its whole batch with it.
            "topic.metadata.propagation.max.ms": round(min(1000, 250 * self._timeout)),
            "error_cb": self._trouble.note,
            "partitioner": "murmur2_random",  # a key goes where Java's producers send it
            "logger": logger,
            **given,
            "enable.idempotence": True,
        }
        self._topic = topic
        self._lock = threading.Lock()
        # A forked child has none of a producer's threads, so each process makes its own.
        self._producers: dict[int, Any] = {}

    def check_message(self, message: Message) -> None:
        if not callable(self._topic):
            _check_topic(choose(self._topic, message))
        if (size := _size(message)) > (most := int(self._config["message.max.bytes"])):
            raise BrokerError(
                f"The message takes {size:,} bytes, over Kafka's {most:,}. Send less, or raise "
                "message.max.bytes both here and on the broker"
            )

    def send(self, messages: Sequence[Message]) -> Sequence[Exception | None]:
        producer = self._producer()
        answers: list[Exception | None] = [None] * len(messages)
        topics: dict[int, str] = {}
        reports: dict[int, Any] = {}

        def on_delivery(index: int, error: Any, _: object) -> None:
            reports[index] = error

        for index, message in enumerate(messages):
            try:
                topic = _check_topic(choose(self._topic, message))
                producer.produce(
                    topic,
                    message.body,
                    message.key,
                    headers=_headers(message),
                    on_delivery=partial(on_delivery, index),
                )
            except self._kafka.KafkaException as error:
                reports[index] = error.args[0]
            except Exception as error:
                answers[index] = error
                continue
            topics[index] = topic
        try:
            # This ends, because the producer reports on each message within message.timeout.ms.
            while len(reports) < len(topics):
                producer.flush(_POLL)
        # flush() raises only fatal errors, after which the producer is of no use.
        except self._kafka.KafkaException as error:
            self.close()
            raise Unavailable(f"Kafka's producer failed: {error}") from None
        failed = {index: report for index, report in reports.items() if report is not None}
        outages = self._outages(producer, {report.name() for report in failed.values()})
        for index, report in failed.items():
            refusal = SharedRefusal if report.name() in _SHARED_ERRORS else BrokerError
            answers[index] = outages.get(report.name()) or refusal(
                f"Kafka did not take {_size(messages[index]):,} bytes for topic "
                f"{topics[index]!r}: {report.str()}"
            )
        raise_if_unavailable(answers)
        return answers

    def close(self) -> None:
        self._producers.pop(os.getpid(), None)

    def _producer(self) -> Any:
        with self._lock:
            producer = self._producers.get(os.getpid())
            if producer is None:
                try:
                    producer = self._producers[os.getpid()] = self._kafka.Producer(self._config)
                except Exception as error:
                    raise Unavailable(f"Kafka's producer refuses its settings: {error}") from None
            return producer

    def _outages(self, producer: Any, errors: set[str]) -> dict[str, Unavailable]:
        """Of the names of a batch's errors, those that are not about their messages."""
        if "_FATAL" in errors:
            self.close()
            return dict.fromkeys(errors, Unavailable(f"Kafka's producer failed{self._trouble}"))
        if "_MSG_TIMED_OUT" in errors:
            # One partition without a leader causes a timeout too, so ask if the cluster answers.
            try:
                producer.list_topics(timeout=min(self._timeout, _LONGEST_PROBE))
            except self._kafka.KafkaException:
                return {"_MSG_TIMED_OUT": Unavailable(f"Kafka does not answer{self._trouble}")}
        return {}


class _Trouble:
    """Why the producer last lost a broker. Of a message, it only says that it timed out."""

    _reason = ""

    def note(self, error: Any) -> None:
        if error.name() != "_ALL_BROKERS_DOWN":  # which follows the error that says why
            self._reason = f": {error.str()}"

    def __str__(self) -> str:
        return self._reason


def _headers(message: Message) -> dict[str, str]:
    return {**message.headers, "id": message.id, "type": message.type}


def _size(message: Message) -> int:
    """The bytes that count towards Kafka's limit, or slightly more."""
    headers = _headers(message)
    text = "".join([message.key or "", *headers, *headers.values()])
    overhead = _RECORD_OVERHEAD + _HEADER_OVERHEAD * len(headers)
    return len(message.body) + len(text.encode()) + overhead


def _check_topic(name: object) -> str:
    if isinstance(name, str) and _TOPIC_NAME.fullmatch(name):
        return name
    raise BrokerError(
        f"Kafka allows no topic called {name!r:.300}. Give Kafka() a topic= of up to 249 "
        "ASCII letters, digits, dots, hyphens and underscores"
    )
