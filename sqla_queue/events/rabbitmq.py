"""Relaying to RabbitMQ: persistent messages, each confirmed by the broker."""

import os
import threading
from collections.abc import Callable, Sequence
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
    SharedRefusal,
    Unavailable,
    choose,
    raise_if_unavailable,
)
from sqla_queue.extras import needs_extra
from sqla_queue.internals.pika import abort

_PERSISTENT = 2
_LONGEST_NAME = 255
_FRAME_OVERHEAD, _HEADER_OVERHEAD = 48, 6
_NOT_FOUND = 404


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
        parameters = _parameters(pika, url)
        self._frame_max = parameters.frame_max
        self._routing_key = routing_key
        timeout = check.seconds(timeout, "timeout", positive=True)
        name = f"RabbitMQ at {parameters.host}:{parameters.port}"
        if not isinstance(exchange, str) or len(exchange.encode()) > _LONGEST_NAME:
            raise DefinitionError(f"exchange= takes a name of up to {_LONGEST_NAME} bytes")
        settings = _Settings(pika, name, exchange, mandatory, timeout)
        self._connect = partial(_Publisher, settings, parameters)
        self._lock = threading.Lock()
        self._publisher: _Publisher | None = None

    def check_message(self, message: Message) -> None:
        routing_key = "" if callable(self._routing_key) else choose(self._routing_key, message)
        _check(message, routing_key, self._frame_max)

    def send(self, messages: Sequence[Message]) -> Sequence[Exception | None]:
        batch = _Batch(messages)
        for index, message in enumerate(messages):
            try:
                batch.routing_keys[index] = choose(self._routing_key, message)
            except Exception as error:
                batch.answers[index] = error
        with self._lock:
            if self._publisher is None or not self._publisher.is_usable:
                self._publisher = self._connect()
            publisher = self._publisher
        publisher.submit(batch)
        answers = batch.settled.result()
        raise_if_unavailable(answers)
        return answers

    def close(self) -> None:
        if self._publisher is not None:
            self._publisher.end("was disconnected from", grace=1)


@dataclass(frozen=True)
class _Settings:
    pika: Any
    name: str
    exchange: str
    mandatory: bool
    timeout: float


@dataclass(eq=False)
class _Batch:
    messages: Sequence[Message]
    routing_keys: dict[int, str] = field(default_factory=dict)
    answers: dict[int, Exception | None] = field(default_factory=dict)
    settled: Future[list[Exception | None]] = field(default_factory=Future)

    def settle(self, otherwise: Callable[[int], Exception | None]) -> None:
        """Wake the sender. `otherwise` speaks for the messages that the broker has not answered."""
        if not self.settled.done():
            answers, indexes = self.answers, range(len(self.messages))
            self.settled.set_result([answers[i] if i in answers else otherwise(i) for i in indexes])

    def fail(self, error: Unavailable) -> None:
        self.settle(lambda _: error)


class _Publisher:
    """One connection, run by a thread of its own, which also answers heartbeats.

    pika's blocking connection would wait for the broker's disk once for every message.
    """

    def __init__(self, settings: _Settings, parameters: Any) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._error: Unavailable | None = None
        self._batches: set[_Batch] = set()
        # Only the connection's thread uses these.
        self._early: list[Callable[[], None]] = []
        self._idle: list[_Channel] = []
        self._blocked_by: str | None = None
        self._connection = settings.pika.SelectConnection(
            parameters,
            on_open_callback=self._on_open,
            on_open_error_callback=self._on_closed,
            on_close_callback=self._on_closed,
        )
        self._loop = self._connection.ioloop
        self._connection.add_on_connection_blocked_callback(self._on_alarm)
        self._connection.add_on_connection_unblocked_callback(self._on_alarm)
        threading.Thread(target=self._run, name="sqla_queue rabbitmq", daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return self._error is None and self._pid == os.getpid()

    def submit(self, batch: _Batch) -> None:
        with self._lock:
            if self._error:
                raise self._error
            self._batches.add(batch)
            self._loop.add_callback_threadsafe(partial(self._begin, batch))

    def end(self, reason: str, *, grace: float = 0) -> Unavailable:
        """Disconnect, which fails the batches that wait. Returns the error of the first call."""
        with self._lock:
            if self._error is None:
                self._error = Unavailable(f"{self._settings.name} {reason}")
                self._loop.add_callback_threadsafe(partial(self._hang_up, grace))
            return self._error

    def _run(self) -> None:
        reason = "is not connected"
        try:
            self._loop.start()
        except Exception as error:
            reason = f"failed: {error!r}"
        finally:
            ending = self.end(reason)
            for batch in list(self._batches):
                batch.fail(ending)
            self._loop.close()

    def _hang_up(self, grace: float) -> None:
        if not (self._connection.is_closed or self._connection.is_closing):
            self._connection.close()
        # The broker may never answer the close.
        self._loop.call_later(grace, partial(abort, self._connection))

    def _on_open(self, _: object) -> None:
        while self._early:
            self._early.pop(0)()

    def _on_closed(self, _: object, reason: Exception) -> None:
        self.end(f"is not connected: {reason!r}")
        self._loop.stop()

    def _on_alarm(self, _: object, frame: Any) -> None:
        self._blocked_by = getattr(frame.method, "reason", None)  # which an unblocking has not

    def _blocked(self) -> Unavailable:
        return Unavailable(f"{self._settings.name} blocks publishers: {self._blocked_by}")

    def _begin(self, batch: _Batch) -> None:
        """Give the batch a channel to itself, as the broker closes one over a single message."""
        self._idle = [each for each in self._idle if each.is_open]
        channel = self._idle.pop() if self._idle else _Channel(self._settings, self._connection)
        timer = self._loop.call_later(self._settings.timeout, partial(self._expire, batch, channel))
        batch.settled.add_done_callback(lambda _: self._finish(batch, channel, timer))
        if self._error:
            batch.fail(self._error)
        elif self._blocked_by is not None:
            batch.fail(self._blocked())
        elif self._connection.is_open:
            channel.publish(batch)
        else:
            self._early.append(partial(channel.publish, batch))

    def _expire(self, batch: _Batch, channel: "_Channel") -> None:
        waited = f"within {self._settings.timeout:g} s"
        # A blocked broker reads nothing, not even a goodbye, so it would keep a connection that we
        # dropped. This one is kept instead, and hears when the alarm is over.
        if self._blocked_by is not None:
            batch.fail(self._blocked())
        elif channel.is_open:
            channel.refuse(BrokerError, f"no confirmation came {waited}")
        else:
            batch.fail(self.end(f"did not answer {waited}"))

    def _finish(self, batch: _Batch, channel: "_Channel", timer: object) -> None:
        self._loop.remove_timeout(timer)
        with self._lock:
            self._batches.discard(batch)
        if channel.release():
            self._idle.append(channel)


class _Channel:
    """Publishes one batch at a time, and collects the broker's answers. It opens on first use."""

    def __init__(self, settings: _Settings, connection: Any) -> None:
        self._settings = settings
        self._connection = connection
        self._channel: Any = None
        self._is_confirming = False
        self._batch = _Batch(())
        self._last_tag = 0
        self._in_flight: dict[int, int] = {}
        """The index in the batch of each delivery tag."""
        self._returned: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._is_confirming and bool(self._channel.is_open)

    def publish(self, batch: _Batch) -> None:
        self._batch = batch
        if self.is_open:
            self._publish()
        else:
            self._channel = self._connection.channel(on_open_callback=self._on_open)
            self._channel.add_on_close_callback(self._on_closed)
            self._channel.add_on_return_callback(self._on_return)

    def refuse(self, kind: type[BrokerError], reason: str) -> None:
        """End the batch, and give this reason for all its unconfirmed messages."""
        self._batch.settle(lambda index: self._refusal(kind, index, reason))

    def release(self) -> bool:
        """Forget the batch, and return whether the channel can take another."""
        self._batch = _Batch(())
        if self.is_open and not self._in_flight:
            return True
        self._in_flight.clear()
        if self._channel and not (self._channel.is_closed or self._channel.is_closing):
            self._channel.close()
        return False

    def _on_open(self, channel: Any) -> None:
        channel.confirm_delivery(self._on_confirm, self._on_confirming)

    def _on_confirming(self, _: object) -> None:
        self._is_confirming = True
        self._publish()

    def _publish(self) -> None:
        batch, settings = self._batch, self._settings
        # pika encodes the properties as it publishes, so one object can serve every message.
        properties = settings.pika.BasicProperties("application/json", delivery_mode=_PERSISTENT)
        for index, routing_key in batch.routing_keys.items():
            message = batch.messages[index]
            properties.message_id, properties.type = message.id, message.type
            properties.headers = _headers(message) or None
            try:
                _check(message, routing_key, self._connection.params.frame_max)
                self._channel.basic_publish(
                    settings.exchange, routing_key, message.body, properties, settings.mandatory
                )
            except Exception as error:  # nothing was sent, so no delivery tag was spent
                batch.answers[index] = error
            else:
                self._last_tag += 1
                self._in_flight[self._last_tag] = index
        self._settle_if_answered()

    def _on_return(self, _: object, returned: object, properties: Any, body: bytes) -> None:
        """Note a message that no queue took. The broker still confirms it, right after this."""
        self._returned.add(properties.message_id)

    def _on_confirm(self, frame: Any) -> None:
        batch, last = self._batch, frame.method.delivery_tag
        first = next(iter(self._in_flight), last) if frame.method.multiple else last
        is_stored = isinstance(frame.method, self._settings.pika.spec.Basic.Ack)
        for tag in range(first, last + 1):
            if (index := self._in_flight.pop(tag, None)) is None:
                continue
            reason = None if is_stored else "its queue may be full"
            if batch.messages[index].id in self._returned:
                self._returned.remove(batch.messages[index].id)
                reason = "no queue is bound to that. Declare and bind one, or pass mandatory=False"
            batch.answers[index] = self._refusal(BrokerError, index, reason) if reason else None
        self._settle_if_answered()

    def _on_closed(self, _: object, reason: Any) -> None:
        # If the whole connection has ended, the publisher fails the batch.
        if not isinstance(reason, self._settings.pika.exceptions.ChannelClosedByBroker):
            return
        text = reason.reply_text
        is_about_exchange = "access to exchange" in text or "internal exchange" in text
        if reason.reply_code == _NOT_FOUND or is_about_exchange:
            self._batch.fail(Unavailable(f"{self._settings.name} takes no messages: {text}"))
        else:
            self.refuse(SharedRefusal, text)

    def _settle_if_answered(self) -> None:
        if not self._in_flight:
            self._batch.settle(lambda _: None)

    def _refusal(self, kind: type[BrokerError], index: int, reason: str) -> BrokerError:
        batch, settings = self._batch, self._settings
        return kind(
            f"{settings.name} did not take {len(batch.messages[index].body):,} bytes for routing "
            f"key {batch.routing_keys[index]!r} on exchange {settings.exchange!r}: {reason}"
        )


def _headers(message: Message) -> dict[str, str]:
    return message.headers if message.key is None else {**message.headers, "key": message.key}


def _check(message: Message, routing_key: object, frame_max: int) -> None:
    """Refuse what AMQP cannot carry. Over headers that fill a frame, the broker would hang up."""
    if not isinstance(routing_key, str):
        raise BrokerError(f"routing_key= must give a string, not {routing_key!r:.80}")
    headers = _headers(message)
    for name in (routing_key, message.type, *headers):
        if (size := len(name.encode())) > _LONGEST_NAME:
            raise BrokerError(f"{name!r:.80} takes {size:,} bytes, over RabbitMQ's {_LONGEST_NAME}")
    if "CC" in headers or "BCC" in headers:
        raise BrokerError("RabbitMQ keeps the headers CC and BCC for routing: use another name")
    text = "".join([message.id, message.type, *headers, *headers.values()])
    if (size := len(text.encode()) + _HEADER_OVERHEAD * len(headers) + _FRAME_OVERHEAD) > frame_max:
        raise BrokerError(f"The headers take {size:,} bytes, over RabbitMQ's {frame_max:,}")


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
