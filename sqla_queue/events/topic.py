"""Durable topics: every consumer group gets every committed event, as a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any, TypeVar, Unpack

from sqlalchemy.orm import Session

from sqla_queue import options as check
from sqla_queue.codec.arguments import ArgumentCodec
from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.events import groups
from sqla_queue.events.broker import Broker
from sqla_queue.events.fanout import NewEvent, Route
from sqla_queue.events.groups import Group
from sqla_queue.events.relay import DEFAULT_SIZE, Relay, TopicRelay
from sqla_queue.events.subscribers import BatchSubscriber, Subscriber, event_parameter
from sqla_queue.handling.handler import ITEM, Handler, HandlerOptions
from sqla_queue.jobs import buffer
from sqla_queue.jobs.headers import KEY_HEADER, EnqueueHook, headers_for
from sqla_queue.jobs.labels import Labelling
from sqla_queue.jobs.limits import Limit
from sqla_queue.jobs.options import build_template
from sqla_queue.publish import E, Publishable, TopicOptions
from sqla_queue.schema.columns import DEFAULT_QUEUE
from sqla_queue.task import Enqueueable
from sqla_queue.worker.definition import QueueDefinition

F = TypeVar("F", bound=Callable[..., Any])


class SubscriberOptions(HandlerOptions, total=False):
    queue: str
    priority: int
    limit: Limit


@dataclass(frozen=True)
class TopicHost:
    """What topics need of their `JobQueue`."""

    definition: QueueDefinition
    labelling: Labelling
    hooks: Sequence[EnqueueHook]
    max_payload_size: int
    add_task: Callable[[Handler, Any], Enqueueable[...]]
    groups: list[Group] = field(default_factory=list)
    """Those that this process declares. The database may know of more."""


class Topic(Publishable[E]):
    """What `jobs.topic()` returns."""

    def __init__(
        self,
        host: TopicHost,
        name: str,
        event_type: Any,
        key: Callable[[E], check.FlowKey] | None,
    ) -> None:
        self.name = check.name(name, "A topic's name")
        self._groups: list[Group] = []
        if key is not None and not callable(key):
            raise DefinitionError("key= takes a function, such as lambda event: event.order_id")
        self._host = host
        self._key = key
        self._event_type = Parameter.empty if event_type is None else event_type
        self._codec = _EventCodec(name, [event_parameter(self._event_type)], host.max_payload_size)
        self._plain_route: Route | None = None

    def subscriber(
        self,
        *,
        group: str,
        ordered: bool = True,
        size: int | None = None,
        **options: Unpack[SubscriberOptions],
    ) -> Callable[[F], F]:
        """Have a function take every event on behalf of `group`, after an optional context.

        Events that have a key come one at a time per key, unless `ordered` is false. With `size`,
        the function takes a list of up to that many events, as a batch task does.
        """
        check.known(options, SubscriberOptions, "subscriber")

        def register(function: F) -> F:
            kind = Subscriber if size is None else BatchSubscriber
            name, most = self._task_name(group), self._host.max_payload_size
            handler = kind(function, name, options, most, self._event_type)
            handler.batch_size = None if size is None else check.count(size, "size")
            self._add(group, handler, ordered, options)
            return function

        return register

    def relay(
        self,
        broker: Broker,
        *,
        group: str | None = None,
        ordered: bool = True,
        size: int = DEFAULT_SIZE,
        queue: str = DEFAULT_QUEUE,
    ) -> None:
        """Forward every event to a broker, as a group that is by default named after it."""
        group = type(broker).__name__.lower() if group is None else group
        relay = Relay(self._host.labelling.columns, broker, size)
        handler = TopicRelay(relay, self._task_name(group), self.name)
        self._add(group, handler, ordered, {"queue": queue})

    def _publish_in(self, session: Session, event: E, options: TopicOptions) -> None:
        if options:
            check.known(options, TopicOptions, "publish")
        snapshot = self._codec.snapshot({ITEM: event})
        snapshot.check_session(session)
        headers = headers_for(self._host.hooks, self.name, DEFAULT_QUEUE)
        if (key := self._key_of(event, options)) is not None:
            headers = {**(headers or {}), KEY_HEADER: key}
        if columns := options.get("columns"):
            route = self._route(columns)
        else:
            route = self._plain_route = self._plain_route or self._route({})
        buffer.add(session, NewEvent(route, snapshot, key, headers))

    def __repr__(self) -> str:
        return f"<Topic {self.name}>"

    def _key_of(self, event: E, options: TopicOptions) -> str | None:
        if "key" in options:
            return check.flow_key(options["key"], "key")
        if self._key is None:
            return None
        return check.flow_key(self._key(event), f"The key of topic {self.name!r}")

    def _route(self, columns: Mapping[str, Any]) -> Route:
        template = build_template(self._host.labelling, self.name, {"columns": columns})
        try:
            template.check_columns()
        except ArgumentError as error:
            raise ArgumentError(str(error).replace("task.using(", "publish(..., ")) from None
        values = {key: value for key, value in template.values.items() if key not in _SET_BY_GROUP}
        return Route(template.columns, self.name, self._groups, values)

    def _task_name(self, group: str) -> str:
        if ":" in check.name(group, "group"):
            raise DefinitionError(f"A group's name cannot hold a colon, as {group!r} does")
        if any(each.group == group for each in self._groups):
            raise DefinitionError(
                f"Topic {self.name!r} already has a subscriber for group {group!r}. "
                "Each subscriber needs a group of its own"
            )
        return groups.task_name(self.name, group)

    def _add(self, name: str, handler: Handler, ordered: bool, options: SubscriberOptions) -> None:
        host, labelling = self._host, self._host.labelling
        task = host.add_task(handler, options)
        # In lanes of their own, groups take turns: one that is catching up delays no other.
        is_divided = labelling.own_lanes.setdefault(task.name, None) is not None
        is_settled = labelling.fair_by is None and not is_divided
        lane = labelling.label(task.name, {}) if is_settled else ""
        priority = options.get("priority", 0)
        group = Group(self.name, name, task.name, task.queue, priority, lane, bool(ordered))
        if not host.groups:
            host.definition.periodic.append(
                partial(groups.register, labelling.columns, host.groups)
            )
        host.groups.append(group)
        self._groups.append(group)


_SET_BY_GROUP = ("task", "queue", "lane_label")


class _EventCodec(ArgumentCodec):
    def refusal(self, name: str, problem: str) -> ArgumentError:
        path = name.removeprefix(ITEM).removeprefix(".")
        subject = f"Field {path!r} of the event" if path else "The event"
        return ArgumentError(f"{subject} for topic {self._task!r} {problem}")
