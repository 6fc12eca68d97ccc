"""Relaying to Kafka, with an idempotent producer that waits for all in-sync replicas."""

import os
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
    choose,
)
from sqla_queue.extras import needs_extra
from sqla_queue.loggers import get_logger

logger = get_logger("sqla_queue.events.kafka")

_POLL = 0.01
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
        self._config = {
            "message.timeout.ms": round(1000 * check.seconds(timeout, "timeout", positive=True)),
            "partitioner": "murmur2_random",  # a key goes where Java's producers send it
            "logger": logger,
            **given,
            "enable.idempotence": True,
        }
        self._topic = topic
        self._lock = threading.Lock()
        # A forked child has none of a producer's threads, so each process makes its own.
        self._producers: dict[int, Any] = {}

    def send(self, messages: Sequence[Message]) -> Sequence[Exception | None]:
        producer = self._producer()
        reports: dict[int, Any] = {}

        def on_delivery(index: int, error: Any, _: object) -> None:
            reports[index] = error and self._kafka.KafkaException(error)

        for index, message in enumerate(messages):
            try:
                producer.produce(
                    choose(self._topic, message),
                    message.body,
                    message.key,
                    headers={**message.headers, "id": message.id, "type": message.type},
                    on_delivery=partial(on_delivery, index),
                )
            except Exception as error:
                reports[index] = error
        try:
            # This ends, because the producer reports on each message within message.timeout.ms.
            while len(reports) < len(messages):
                producer.flush(_POLL)
        # flush() raises only fatal errors, after which the producer is of no use.
        except self._kafka.KafkaException:
            self.close()
            raise
        refusals = [reports[index] for index in range(len(messages))]
        if refusals and all(map(self._is_about_the_cluster, refusals)):
            self.close()
            raise BrokerError(f"Kafka took no message: {refusals[0]}")
        return refusals

    def close(self) -> None:
        self._producers.pop(os.getpid(), None)

    def _producer(self) -> Any:
        with self._lock:
            producer = self._producers.get(os.getpid())
            if producer is None:
                producer = self._producers[os.getpid()] = self._kafka.Producer(self._config)
            return producer

    def _is_about_the_cluster(self, refusal: Exception | None) -> bool:
        if not isinstance(refusal, self._kafka.KafkaException):
            return False
        codes = self._kafka.KafkaError
        return refusal.args[0].code() in (codes._MSG_TIMED_OUT, codes._FATAL)
