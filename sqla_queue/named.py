"""`jobs.named()`: a task that is known only by name, and so can be enqueued without its code.

Its jobs are what a plain INSERT would write: JSON arguments, and no queue or priority unless
`using()` names one (see `jobs/routing.py`). If this process defines the task after all, the same
calls work, and are then checked and given the task's own options.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self, Unpack

import msgspec
from sqlalchemy import inspect
from sqlalchemy.orm import InstanceState, Mapper, make_transient_to_detached
from sqlalchemy.orm.attributes import set_committed_value

from sqla_queue import options as check
from sqla_queue.codec import jsonb
from sqla_queue.codec.arguments import ArgumentCodec
from sqla_queue.db.keys import id_of
from sqla_queue.errors import ArgumentError
from sqla_queue.handling.handler import Handler
from sqla_queue.jobs.headers import EnqueueHook
from sqla_queue.jobs.labels import Labelling
from sqla_queue.jobs.options import JobOptions, JobTemplate
from sqla_queue.options import NO_PRIORITY, NO_QUEUE
from sqla_queue.schema.columns import DEFAULT_QUEUE
from sqla_queue.task import Enqueueable

_UNCHANGED = frozenset({str, int, bool, type(None)})


def _any_arguments(**arguments: Any) -> None:
    """The signature of a task whose own is not known."""


@lru_cache(maxsize=1024)
def _handler(name: str, max_payload_size: int) -> Handler:
    """`named()` is often called for each enqueue, and a codec takes far longer to build."""
    return Handler(_any_arguments, name, {}, max_payload_size)


class NamedTask(Enqueueable[...]):
    """What `jobs.named()` returns. It takes its arguments by keyword."""

    _converts_calls = True

    def __init__(
        self,
        name: str,
        labelling: Labelling,
        hooks: Sequence[EnqueueHook],
        max_payload_size: int,
        find: Callable[[str], Enqueueable[...] | None],
    ) -> None:
        handler = _handler(check.name(name, "name"), max_payload_size)
        super().__init__(handler, labelling, hooks, {})
        self._find = find
        self._changes: tuple[JobOptions, ...] = ()
        self._defined: Enqueueable[...] | None = None

    @property
    def queue(self) -> str:
        """The named queue that its jobs go to, as far as this process knows."""
        return self._resolved()._template.values["queue"] or DEFAULT_QUEUE

    def using(self, **options: Unpack[JobOptions]) -> Self:
        changed = super().using(**options)
        changed._changes += (options | {"after": changed._template.after},)
        changed._defined = None
        return changed

    def _template_for(self, options: JobOptions) -> JobTemplate:
        template = super()._template_for(options)
        unnamed = {"queue": NO_QUEUE, "priority": NO_PRIORITY}
        left_open = {name: value for name, value in unnamed.items() if name not in options}
        return replace(template, values={**template.values, **left_open})

    def _resolved(self) -> Enqueueable[...]:
        # This is asked at each enqueue, because the task's module may be imported later.
        if self._defined is None and (task := self._find(self.name)):
            for options in self._changes:
                task = task.using(**options)
            self._defined = task
        return self._defined or self

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
        if args or not isinstance(kwargs, Mapping):
            raise ArgumentError(
                f"jobs.named({self.name!r}) takes the task's arguments by keyword, as in order=42"
            )
        stored = {name: self._as_json(name, value) for name, value in kwargs.items()}
        if (task := self._resolved()) is self:
            return stored
        codec, rebuilt = task._handler.codec, {}
        for name, value in task._bind((), stored).items():
            if name not in codec.references:
                rebuilt[name] = codec.from_json(name, value)
            elif _states(kwargs.get(name)):
                rebuilt[name] = kwargs[name]
            else:
                rebuilt[name] = _stand_ins(codec, name, value)
        return rebuilt

    def _as_json(self, name: str, value: object) -> object:
        if type(value) in _UNCHANGED:
            return value
        codec = self._handler.codec
        if states := _states(value):
            if not all(state.has_identity for state in states):
                raise codec.refusal(name, "has no id yet: call session.flush() first")
            keys = [id_of(state.identity or ()) for state in states]
            value = keys if isinstance(value, list | tuple) else keys[0]
        try:
            text = jsonb.encode(value, self._handler.max_payload_size, is_argument=True)
        except jsonb.Unstorable as error:
            raise codec.refusal(name, str(error)) from None
        return msgspec.json.decode(text)


def _states(value: object) -> list[InstanceState[Any]]:
    """The states of a mapped instance or of a list of them. Any other value has none."""
    states = []
    for each in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(state := inspect(each, raiseerr=False), InstanceState):
            return []
        states.append(state)
    return states


def _stand_ins(codec: ArgumentCodec, name: str, value: object) -> object:
    """For a row argument that was given by id, instances that have nothing but that id."""
    reference = codec.references[name]
    try:
        stored = msgspec.convert(value, reference.stored_type, strict=False)
    except msgspec.ValidationError as error:
        raise codec.refusal(name, f"takes a row or its id: {error}") from None
    instances = [_stand_in(reference.mapper, key) for key in reference.keys(stored)]
    return reference.argument(stored, instances)


def _stand_in(mapper: Mapper[Any], key: tuple[Any, ...]) -> object:
    mapper.registry.configure()
    instance = mapper.class_manager.new_instance()
    for column, part in zip(mapper.primary_key, key, strict=True):
        set_committed_value(instance, mapper.get_property_by_column(column).key, part)
    make_transient_to_detached(instance)
    return instance
