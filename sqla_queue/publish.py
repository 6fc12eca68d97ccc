"""Publishing: NOTIFY for a channel, and the way in for durable topics."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic, TypedDict, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Text, bindparam, func, inspect, select
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import Mapper, Session

from sqla_queue import options as check
from sqla_queue.codec import jsonb
from sqla_queue.db.arrays import unnest
from sqla_queue.errors import ArgumentError, TransactionError
from sqla_queue.jobs import buffer
from sqla_queue.schema.install import require_postgresql

E = TypeVar("E")

MAX_CHANNEL_SIZE = 63
MAX_PAYLOAD_SIZE = 7_999

_NOTIFY = select(func.pg_notify(bindparam("channel", type_=Text), bindparam("payload", type_=Text)))
_EVENTS = unnest("events", {"channel": Text(), "payload": Text()})
_NOTIFY_MANY = select(func.count(func.pg_notify(_EVENTS.c.channel, _EVENTS.c.payload)))

_sent: WeakKeyDictionary[Any, Counter[int]] = WeakKeyDictionary()
"""For each open transaction, how often it has sent each event, by the event's hash."""
_AS_WHITESPACE = str.maketrans("01", " \t")


class ChannelOptions(TypedDict, total=False):
    mapper: type[Any]
    """In a session with several binds, a model whose database the event goes to."""


class TopicOptions(TypedDict, total=False):
    key: check.FlowKey
    """Each group gets the events of one key one at a time, in order."""
    columns: Mapping[str, Any]
    """Values for the job model's own columns."""


class Publishable(ABC, Generic[E]):
    """A topic, as a session sees it. `E` is the type of its events."""

    @abstractmethod
    def _publish_in(self, session: Session, event: E, options: TopicOptions) -> None:
        """What `publish(session, topic, event)` does."""


@dataclass(eq=False, slots=True)
class _LiveEvent:
    channel: str
    payload: str
    mapper: Mapper[Any] | None
    # An event is only written by its own session.
    ready_for = None
    rows = ()

    @property
    def writer(self) -> Any:
        return _notify


def publish_in(session: Session, target: object, payload: object, options: Any) -> None:
    if isinstance(target, Publishable):
        target._publish_in(session, payload, options)
        return
    channel = channel_name(target)
    if options:
        check.known(options, ChannelOptions, "channel")
    try:
        encoded = jsonb.encode(payload, MAX_PAYLOAD_SIZE)
    except jsonb.Unstorable as error:
        is_too_long = isinstance(error, jsonb.TooLarge)
        hint = " by NOTIFY; publish a row's id, or use a durable topic" if is_too_long else ""
        raise ArgumentError(f"The payload for channel {channel!r} {error}{hint}") from None
    mapper = _mapper_of(options.get("mapper"))
    _check_session(session, mapper)
    buffer.add(session, _LiveEvent(channel, encoded.decode(), mapper))


def channel_name(value: object) -> str:
    """Refuses what NOTIFY would abort the transaction over, and what LISTEN would cut short."""
    if not (isinstance(value, str) and value and value.isprintable()):
        raise ArgumentError(f"A channel's name must be printable text, not {value!r:.80}")
    if (size := len(value.encode())) > MAX_CHANNEL_SIZE:
        raise ArgumentError(
            f"Channel {value!r:.80} takes {size:,} bytes, over PostgreSQL's {MAX_CHANNEL_SIZE}: "
            "shorten it, and put the rest in the payload"
        )
    return str.__str__(value)


def _mapper_of(model: object) -> Mapper[Any] | None:
    mapper = None if model is None else inspect(model, raiseerr=False)
    if model is None or isinstance(mapper, Mapper):
        return mapper
    raise ArgumentError(f"mapper= takes a mapped class, not {model!r:.80}")


def _check_session(session: Session, mapper: Mapper[Any] | None) -> None:
    if session.twophase:
        raise TransactionError(
            "PostgreSQL cannot prepare a transaction that has sent NOTIFY. "
            "In a two-phase session, publish to a durable topic instead"
        )
    if isinstance(session, ShardedSession):  # its shard is chosen as it is written
        return
    try:
        require_postgresql(session.get_bind(mapper).dialect)
    except UnboundExecutionError:
        raise ArgumentError(
            "This session has no default bind. Say which database the event goes to by naming "
            "one of its models, as in publish(..., mapper=Order)"
        ) from None


def _notify(_: Session, connect: buffer.Connect, events: Sequence[_LiveEvent]) -> None:
    for mapper, same_database in groupby(events, attrgetter("mapper")):
        connection, part = connect(mapper), list(same_database)
        channels, payloads = [each.channel for each in part], _distinct_payloads(connection, part)
        if len(part) == 1:
            connection.execute(_NOTIFY, {"channel": channels[0], "payload": payloads[0]})
        else:
            connection.execute(
                _NOTIFY_MANY, {"events_channel": channels, "events_payload": payloads}
            )


def _distinct_payloads(connection: Connection, events: Sequence[_LiveEvent]) -> list[str]:
    """PostgreSQL sends only one of a transaction's equal notifications.

    So a repeat ends in its own number, spelled in whitespace, which readers of JSON ignore.
    """
    sent, payloads = _sent.setdefault(connection.get_transaction(), Counter()), []
    for event in events:
        payload, key = event.payload, hash((event.channel, event.payload))
        if repeat := sent[key]:
            payload += f"{repeat:b}".translate(_AS_WHITESPACE)
            if len(payload.encode()) > MAX_PAYLOAD_SIZE:
                raise ArgumentError(
                    f"A payload for channel {event.channel!r} is repeated in this transaction, and "
                    "leaves no room to tell it from the earlier one. Shorten it by a few bytes"
                )
        sent[key] += 1
        payloads.append(payload)
    return payloads
