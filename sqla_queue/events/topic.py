"""Durable topics: every consumer group gets every committed event, as a job."""

from collections.abc import Callable, Mapping, Sequence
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
from sqla_queue.events.relay import DEFAULT_SIZE, Relay, TaskRelay, TopicRelay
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


class Bus:
    """The topics, consumer groups and relays of one `JobQueue`."""

    def __init__(
        self,
        definition: QueueDefinition,
        labelling: Labelling,
        hooks: Sequence[EnqueueHook],
        max_payload_size: int,
        add_task: Callable[[Handler, Any], Enqueueable[...]],
    ) -> None:
        self.labelling = labelling
        self.hooks = hooks
        self.max_payload_size = max_payload_size
        self.topics: dict[str, Topic[Any]] = {}
        self.groups: list[Group] = []
        """The groups that this process declares. The database may know of more."""
        self._definition = definition
        self._add_task = add_task
        self._relays: dict[str, Relay] = {}
        self._tasks: list[Enqueueable[...]] = []
        # A queue without topics needs this too, as a removed group's code has usually been deleted.
        definition.periodic.append(lambda: partial(groups.tidy_removed, labelling.columns))

    def topic(
        self, name: str, event_type: Any, key: Callable[[Any], check.FlowKey] | None
    ) -> "Topic[Any]":
        topic: Topic[Any] = Topic(self, name, event_type, key)
        if self.topics.setdefault(topic.name, topic) is not topic:
            raise DefinitionError(f"Topic {name!r} is defined already: import that one")
        return topic

    def relay(self, queue: str, broker: Broker, size: int) -> None:
        if check.name(queue, "queue") in self._relays:
            raise DefinitionError(
                f"Queue {queue!r} has a relay already. To reach several brokers, use a topic"
            )
        self._relays[queue] = Relay(self.labelling.columns, broker, size)
        for task in self._tasks:
            if task.queue == queue:
                self._divert(task)

    def add_group(
        self, topic: str, name: str, handler: Handler, ordered: bool, options: SubscriberOptions
    ) -> Group:
        """Declare a consumer group, and the task that works its events."""
        labelling, task = self.labelling, self._add_task(handler, options)
        # Each group gets lanes of its own, so that one with a backlog does not delay the others.
        has_limit_key = labelling.own_lanes.setdefault(task.name, None) is not None
        # A label that depends on the job's columns is left empty, for a worker to fill in.
        has_fixed_label = labelling.fair_by is None and not has_limit_key
        lane = labelling.label(task.name, {}) if has_fixed_label else ""
        priority = options.get("priority", 0)
        group = Group(topic, name, task.name, task.queue, priority, lane, bool(ordered))
        if not self.groups:
            register = partial(groups.register, labelling.columns, self.groups)
            # This goes first, or the worker might cancel the jobs of a group that it brings back.
            self._definition.periodic.insert(0, lambda: register)
        self.groups.append(group)
        return group

    def task_added(self, task: Enqueueable[...]) -> None:
        """Note a new task. It is relayed whether its queue's relay is declared before or after."""
        if not isinstance(task._handler, Subscriber | TopicRelay):
            self._tasks.append(task)
            if task.queue in self._relays:
                self._divert(task)

    def _divert(self, task: Enqueueable[...]) -> None:
        handlers = self._definition.handlers
        relay = TaskRelay(self._relays[task.queue], handlers[task.name])
        relay.aliases = task._handler.aliases
        task._checks.append(relay.check_enqueue)
        for name in (task.name, *relay.aliases):
            handlers[name] = relay
            self.labelling.own_lanes.setdefault(name, None)


class Topic(Publishable[E]):
    """What `jobs.topic()` returns."""

    def __init__(
        self,
        bus: Bus,
        name: str,
        event_type: Any,
        key: Callable[[E], check.FlowKey] | None,
    ) -> None:
        self.name = check.name(name, "A topic's name")
        self._groups: list[Group] = []
        self._relays: list[TopicRelay] = []
        if key is not None and not callable(key):
            raise DefinitionError("key= takes a function, such as lambda event: event.order_id")
        self._bus = bus
        self._key = key
        self._event_type = Parameter.empty if event_type is None else event_type
        self._codec = _EventCodec(name, [event_parameter(self._event_type)], bus.max_payload_size)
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
            name, most = self._task_name(group), self._bus.max_payload_size
            handler = kind(function, name, options, most, self._event_type)
            handler.batch_size = None if size is None else check.count(size, "size")
            self._groups.append(self._bus.add_group(self.name, group, handler, ordered, options))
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
        relay = Relay(self._bus.labelling.columns, broker, size)
        handler = TopicRelay(relay, self._task_name(group), self.name)
        self._groups.append(
            self._bus.add_group(self.name, group, handler, ordered, {"queue": queue})
        )
        self._relays.append(handler)

    def _publish_in(self, session: Session, event: E, options: TopicOptions) -> None:
        if options:
            check.known(options, TopicOptions, "publish")
        snapshot = self._codec.snapshot({ITEM: event})
        snapshot.check_session(session)
        headers = headers_for(self._bus.hooks, self.name, DEFAULT_QUEUE)
        key = self._key_of(event, options)
        for relay in self._relays:
            relay.check_event(snapshot.encoded, key, headers)
        if key is not None:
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
        template = build_template(self._bus.labelling, self.name, {"columns": columns})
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


_SET_BY_GROUP = ("task", "queue", "priority", "lane_label")


class _EventCodec(ArgumentCodec):
    def refusal(self, name: str, problem: str) -> ArgumentError:
        path = name.removeprefix(ITEM).removeprefix(".")
        subject = f"Field {path!r} of the event" if path else "The event"
        return ArgumentError(f"{subject} for topic {self._task!r} {problem}")
