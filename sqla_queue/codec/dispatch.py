"""Handlers made by `functools.singledispatch`, which go by the class of their first argument."""

from collections.abc import Callable
from functools import wraps
from types import NoneType
from typing import Any, Union

from sqla_queue.codec import hints

_PLAIN = (str, int, float, bool, NoneType, list, dict)


def taking_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """A job names all its arguments, but a dispatcher takes its first only by position."""
    if not hints.is_dispatcher(function):
        return function
    first = hints.parameters_of(function)[0].name

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args = (kwargs.pop(first), *args) if first in kwargs else args
        return function(*args, **kwargs)

    return call


def widened(function: Any, name: str, annotation: Any) -> Any:
    """A parameter's annotation, with the registered classes if it is the one dispatched on."""
    if not hints.is_dispatcher(function) or name != hints.parameters_of(function)[0].name:
        return annotation
    registered = [each for each in function.registry if each is not object]
    is_open = annotation is hints.UNANNOTATED or hints.is_any(annotation)
    return Union[(*(_PLAIN if is_open else [annotation]), *registered)]
