"""`unique=` as a function, which makes a job's key from the arguments that it names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from sqla_queue import options as check
from sqla_queue.codec import hints
from sqla_queue.errors import ArgumentError

if TYPE_CHECKING:
    from sqla_queue.handling.handler import Handler

KeyOf = Callable[[Mapping[str, object]], str]
"""Gives the unique key of a call, whose arguments are named as in its payload."""

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def key_function(handler: "Handler", unique: object) -> KeyOf | None:
    """Check a task's `unique=` against its signature, if it is a function."""
    if not callable(unique):
        return None
    if not handler.batch_size:
        parameters = hints.parameters_of(handler.function)[handler.takes_context :]
        return _ByName(unique, handler.name, parameters)
    subject = f"The unique= function of batch task {handler.name!r}"
    try:
        inspect.signature(unique).bind(None)
    except (TypeError, ValueError):
        raise ArgumentError(f"{subject} must take one item, as in lambda item: item.id") from None

    def of_item(call: Mapping[str, object]) -> str:
        ((name, item),) = call.items()
        # An item may have been given as its fields.
        whole = handler.codec.from_json(name, item) if type(item) is dict else item
        return check.flow_key(unique(whole), f"{subject} gives a key, which")

    return of_item


class _ByName:
    """`parameters` are the task's. The function takes any of them, by name."""

    def __init__(
        self, function: Callable[..., Any], task: str, parameters: Sequence[Parameter]
    ) -> None:
        self._function = function
        self._subject = f"The unique= function of task {task!r}"
        self._defaults = {p.name: p.default for p in parameters if p.default is not Parameter.empty}
        offered = [each.name for each in parameters if each.kind not in _VARIADIC]
        example = "lambda {0}: {0}".format(offered[0] if offered else "account")
        try:
            wanted = hints.parameters_of(function)
        except (TypeError, ValueError):  # a built-in without a signature
            wanted = None
        if (
            wanted is None
            or inspect.iscoroutinefunction(function)
            or any(each.kind is Parameter.POSITIONAL_ONLY for each in wanted)
        ):
            raise ArgumentError(
                f"{self._subject} must be a plain function that takes arguments by name, "
                f"such as {example}"
            )
        self._takes_all = _takes_any_keyword(wanted)
        named = [each for each in wanted if each.kind not in _VARIADIC]
        self._names = {each.name for each in named}
        self._required = {each.name for each in named if each.default is Parameter.empty}
        if not _takes_any_keyword(parameters):
            for name in sorted(self._required - set(offered)):
                raise ArgumentError(
                    f"{self._subject} takes {name!r}, which is not among the task's arguments "
                    f"({', '.join(offered) or 'it has none'}). Use their names, as in {example}"
                )

    def __call__(self, arguments: Mapping[str, object]) -> str:
        given = {**self._defaults, **arguments}
        for name in sorted(self._required - given.keys()):
            raise ArgumentError(f"{self._subject} takes {name!r}, which this call does not give")
        if not self._takes_all:
            given = {name: given[name] for name in self._names & given.keys()}
        return check.flow_key(self._function(**given), f"{self._subject} gives a key, which")


def _takes_any_keyword(parameters: Sequence[Parameter]) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
