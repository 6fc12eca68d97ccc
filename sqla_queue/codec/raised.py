"""An exception that a step raised, stored so that a later run can raise its like.

Its class is kept by name, and is only looked for among those that are loaded. Of its arguments and
attributes, those are kept that JSON can hold.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec

from sqla_queue.codec import hints, jsonb
from sqla_queue.codec.failures import MAX_MESSAGE_LENGTH, Failure, text_of
from sqla_queue.codec.results import ResultCodec, Unfit, codec_for

_LARGEST_PART = 16 * 1024
_MOST_PARTS = 50


class Raised(msgspec.Struct):
    message: str
    classes: list[str] = []
    """Its own, then its bases."""
    args: list[str] = []
    attributes: dict[str, str] = {}
    members: list[str] = []
    """Those of an exception group."""


def encode(error: Exception) -> str:
    classes = [_name(each) for each in type(error).__mro__ if issubclass(each, Exception)]
    raised = Raised(Failure.of(error).message, classes)
    with suppress(Exception):  # any attribute of an application's error may raise
        if isinstance(error, ExceptionGroup):
            raised.members = [encode(each) for each in error.exceptions[:_MOST_PARTS]]
        for each in error.args[:_MOST_PARTS]:
            text = jsonb.storable_text(text_of(each), MAX_MESSAGE_LENGTH)
            raised.args.append(_encoded(each) or _encoded(text) or "{}")
        for name, value in list(vars(error).items())[:_MOST_PARTS]:
            if encoded := _encoded(value):
                raised.attributes[name] = encoded
    return msgspec.json.encode(raised).decode()


def message_of(stored: str) -> str:
    return msgspec.json.decode(stored, type=Raised).message


def rebuild(stored: str) -> Exception:
    """If its class is gone or cannot be made this way, the nearest base stands in."""
    raised, codec = msgspec.json.decode(stored, type=Raised), _codec()
    for name in raised.classes:
        with suppress(Exception):
            # `__init__` is not called, as its parameters need not be the exception's `args`.
            args, cls = tuple(map(codec.rebuild, raised.args)), _loaded(name)
            if raised.members:
                args = (args[0], [*map(rebuild, raised.members)])
            error = cls.__new__(cls, *args)
            error.args = args
            vars(error).update({key: codec.rebuild(v) for key, v in raised.attributes.items()})
            return error
    return Exception(raised.message)


def _encoded(value: object) -> str | None:
    with suppress(Unfit):
        if snapshot := _codec().take(value):
            return snapshot.payload().decode()
    return None


def _codec() -> ResultCodec:
    return codec_for(hints.UNANNOTATED, _LARGEST_PART)


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _loaded(name: str) -> type[Exception]:
    """Only a class that its module doesn't show, such as a local one, takes a search."""
    module, _, path = name.partition(":")
    with suppress(KeyError, AttributeError):
        outer, *inner = path.split(".")
        found: Any = reduce(getattr, inner, vars(sys.modules[module])[outer])
        if isinstance(found, type) and issubclass(found, Exception):
            return found
    return {_name(each): each for each in _subclasses(Exception)}[name]


def _subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    yield cls
    for each in type.__subclasses__(cls):
        yield from _subclasses(each)
