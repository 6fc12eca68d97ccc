"""A plain pika consumer of a durable classic queue: persistent messages, each acknowledged."""

import json
import time
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import pika
from sqlalchemy import URL

from perf import brokers
from perf.systems import System
from perf.workload import Handler

QUEUE = "jobs"
PERSISTENT = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)


class Adapter(System):
    @classmethod
    def serve(cls, url: URL) -> AbstractContextManager[URL]:
        return brokers.rabbitmq()

    @cached_property
    def channel(self) -> Any:
        address = self.url.render_as_string(hide_password=False)
        return pika.BlockingConnection(pika.URLParameters(f"{address}/%2F?heartbeat=0")).channel()

    @cached_property
    def publisher(self) -> Any:
        """A transaction waits for the disk once a batch; pika's confirms wait once a message."""
        channel = self.channel.connection.channel()
        channel.tx_select()
        return channel

    def install(self) -> None:
        self.channel.queue_declare(QUEUE, durable=True)

    def enqueue(self, numbers: range) -> None:
        for payload in self.load.payloads(numbers):
            self.publisher.basic_publish("", QUEUE, json.dumps(payload), PERSISTENT)
        self.publisher.tx_commit()

    def work(self, handler: Handler) -> None:
        def run(channel: Any, delivery: Any, properties: Any, body: bytes) -> None:
            handler.run(**json.loads(body))
            channel.basic_ack(delivery.delivery_tag)

        self.channel.basic_qos(prefetch_count=self.load.slots)
        self.channel.basic_consume(QUEUE, run)
        self.channel.start_consuming()

    def waiting(self) -> int:
        return int(self._queue().message_count)

    def finished(self) -> int:
        """Counts unacknowledged messages too, because AMQP shows only those that are ready."""
        return self.load.jobs - self.waiting()

    def verify(self) -> int:
        """Once the consumer is gone, whatever it didn't acknowledge is ready again."""
        while self._queue().consumer_count:
            time.sleep(0.01)
        return self.finished()

    def _queue(self) -> Any:
        return self.channel.queue_declare(QUEUE, passive=True).method
