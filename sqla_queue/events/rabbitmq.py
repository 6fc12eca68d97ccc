"""Relaying to RabbitMQ: persistent messages, each confirmed by the broker."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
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

_PERSISTENT = 2


class RabbitMQ(Broker):
    """`url` is an amqp:// or amqps:// URL, or pika's `ConnectionParameters`.

    The routing key is by default the topic's or the task's name. A message that no queue is bound
    to take counts as refused, unless `mandatory` is false: then the broker drops it.
    """

    def __init__(
        self,
        url: Any,
        *,
        exchange: str = "",
        routing_key: Destination = None,
        mandatory: bool = True,
        timeout: Duration = DEFAULT_TIMEOUT,
    ) -> None:
        with needs_extra("rabbitmq"):
            import pika
        self._connect = partial(
            _Publisher, pika, _parameters(pika, url), _Route(exchange, routing_key, mandatory)
        )
        self._timeout = check.seconds(timeout, "timeout", positive=True)
        self._lock = threading.Lock()
        self._publisher: _Publisher | None = None

    def send(self, messages: Sequence[Message]) -> Sequence[Exception | None]:
        with self._lock:
            if self._publisher is None or not self._publisher.is_usable:
                self._publisher = self._connect()
            publisher = self._publisher
        try:
            return publisher.submit(messages).result(self._timeout)
        except TimeoutError:
            reason = (
                f"did not confirm within {self._timeout:g} s; it may be short of memory or disk"
            )
            raise publisher.end(reason) from None

    def close(self) -> None:
        if self._publisher is not None:
            self._publisher.end("was disconnected from")


@dataclass(frozen=True)
class _Route:
    exchange: str
    routing_key: Destination
    mandatory: bool


@dataclass(eq=False)
class _Batch:
    messages: Sequence[Message]
    refusals: list[Exception | None]
    unconfirmed: int = 0
    settled: Future[Sequence[Exception | None]] = field(default_factory=Future)


class _Publisher:
    """One connection, run by a thread of its own, which also answers heartbeats.

    pika's blocking connection would wait for the broker's disk once for every message.
    """

    def __init__(self, pika: Any, parameters: Any, route: _Route) -> None:
        self._pika = pika
        self._route = route
        self._name = f"RabbitMQ at {parameters.host}:{parameters.port}"
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._error: BrokerError | None = None
        self._open: set[_Batch] = set()
        # Only the connection's thread uses these.
        self._channel: Any = None
        self._early: list[_Batch] = []
        self._last_tag = 0
        self._in_flight: dict[int, tuple[_Batch, int]] = {}
        self._returned: dict[str, str] = {}
        self._connection = pika.SelectConnection(
            parameters,
            on_open_callback=lambda opened: opened.channel(on_open_callback=self._on_channel),
            on_open_error_callback=self._on_closed,
            on_close_callback=self._on_closed,
        )
        threading.Thread(target=self._run, name="sqla_queue rabbitmq", daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return self._error is None and self._pid == os.getpid()

    def submit(self, messages: Sequence[Message]) -> Future[Sequence[Exception | None]]:
        batch = _Batch(messages, [None] * len(messages))
        with self._lock:
            if self._error:
                raise self._error
            self._open.add(batch)
            self._connection.ioloop.add_callback_threadsafe(partial(self._publish, batch))
        return batch.settled

    def end(self, reason: str) -> BrokerError:
        """Fail the batches that wait, and disconnect. Returns the error of the first call."""
        with self._lock:
            if self._error is None:
                self._error = BrokerError(f"{self._name} {reason}")
                self._connection.ioloop.add_callback_threadsafe(self._hang_up)
            while self._open:
                self._open.pop().settled.set_exception(self._error)
            return self._error

    def _run(self) -> None:
        try:
            self._connection.ioloop.start()
        except Exception as error:
            self.end(f"failed: {error!r}")
        finally:
            self._connection.ioloop.close()

    def _hang_up(self) -> None:
        if not (self._connection.is_closed or self._connection.is_closing):
            self._connection.close()
        # The broker may never answer the close, so the loop stops after a second in any case.
        self._connection.ioloop.call_later(1, self._connection.ioloop.stop)

    def _on_closed(self, _: object, reason: Exception) -> None:
        self.end(f"is not connected: {reason!r}")
        self._connection.ioloop.stop()

    def _on_channel(self, channel: Any) -> None:
        channel.add_on_close_callback(lambda _, reason: self.end(f"closed the channel: {reason!r}"))
        channel.add_on_return_callback(self._on_return)
        channel.confirm_delivery(self._on_confirm, lambda _: self._on_ready(channel))

    def _on_ready(self, channel: Any) -> None:
        self._channel = channel
        while self._early:
            self._publish(self._early.pop(0))

    def _publish(self, batch: _Batch) -> None:
        if self._error:
            return
        if self._channel is None:
            self._early.append(batch)
            return
        route = self._route
        # pika encodes the properties as it publishes, so one object can serve every message.
        properties = self._pika.BasicProperties("application/json", delivery_mode=_PERSISTENT)
        for index, message in enumerate(batch.messages):
            properties.message_id, properties.type = message.id, message.type
            properties.headers = message.headers or None
            if message.key is not None:
                properties.headers = {**message.headers, "key": message.key}
            try:
                routing_key = choose(route.routing_key, message)
                self._channel.basic_publish(
                    route.exchange, routing_key, message.body, properties, route.mandatory
                )
            except Exception as error:  # nothing was sent, so no delivery tag was spent
                batch.refusals[index] = error
            else:
                self._last_tag += 1
                self._in_flight[self._last_tag] = (batch, index)
                batch.unconfirmed += 1
        if not batch.unconfirmed:
            self._settle(batch)

    def _on_return(self, _: object, returned: Any, properties: Any, body: bytes) -> None:
        """Note a message that no queue took. The broker still confirms it, right after this."""
        self._returned[properties.message_id] = (
            f"has no queue for routing key {returned.routing_key!r} on exchange "
            f"{returned.exchange!r}: declare and bind one, or pass mandatory=False"
        )

    def _on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        first = next(iter(self._in_flight), last) if frame.method.multiple else last
        is_stored = isinstance(frame.method, self._pika.spec.Basic.Ack)
        for tag in range(first, last + 1):
            if (sent := self._in_flight.pop(tag, None)) is None:
                continue
            batch, index = sent
            if self._returned or not is_stored:
                nack = None if is_stored else "refused the message; its queue may be full"
                if reason := self._returned.pop(batch.messages[index].id, nack):
                    batch.refusals[index] = BrokerError(f"{self._name} {reason}")
            batch.unconfirmed -= 1
            if not batch.unconfirmed:
                self._settle(batch)

    def _settle(self, batch: _Batch) -> None:
        with self._lock:
            if batch in self._open:
                self._open.remove(batch)
                batch.settled.set_result(batch.refusals)


def _parameters(pika: Any, url: Any) -> Any:
    if isinstance(url, pika.connection.Parameters):
        return url
    text = url.strip() if isinstance(url, str) else ""
    try:
        if text.lower().startswith(("amqp://", "amqps://")):
            return pika.URLParameters(text)
    # pika's error may quote a part of the password, so ours is raised in its place.
    except (TypeError, ValueError):
        pass
    raise DefinitionError(
        "RabbitMQ() needs a URL such as amqp://user:password@host:5672/vhost, with any special "
        "characters in the password percent-encoded, or pika's ConnectionParameters"
    )
