"""Catching bytes that were passed for text, or text for bytes.

JSON holds bytes as base64 text, so either would be accepted for the other and arrive garbled.
"""

from functools import partial
from typing import Any

import msgspec
from msgspec import inspect

BINARY = (bytes, bytearray, memoryview)

_BINARY_KINDS = (inspect.BytesType, inspect.ByteArrayType, inspect.MemoryViewType)
_TEXT_KINDS = (inspect.StrType, inspect.CustomType)
_NESTING_KINDS = (
    inspect.AnyType,
    inspect.CollectionType,
    inspect.TupleType,
    inspect.DictType,
    inspect.TypedDictType,
    inspect.NamedTupleType,
    inspect.DataclassType,
    inspect.StructType,
)

# A type that msgspec doesn't know counts as text. It is either stored as text, like a Path, or has
# validated itself, like a pydantic model.
_as_builtins = partial(msgspec.to_builtins, builtin_types=BINARY, enc_hook=lambda _: "")


def look_alikes(annotation: Any) -> tuple[type, ...] | None:
    """The types that JSON would wrongly accept for this annotation.

    Returns `None` if the annotation has nested values, which `mistaken()` has to compare instead.
    """
    kinds = _members(inspect.type_info(Any if annotation is object else annotation))
    if any(isinstance(kind, _NESTING_KINDS) for kind in kinds):
        return None
    if any(isinstance(kind, _BINARY_KINDS) for kind in kinds):
        return (str,)
    return BINARY if any(isinstance(kind, _TEXT_KINDS) for kind in kinds) else ()


def mistaken(given: object, rebuilt: object) -> type | None:
    """The type of a value, at any depth of `given`, that JSON has turned into the other kind."""
    return _mistaken(_as_builtins(given), _as_builtins(rebuilt))


def _members(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _members(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [member for each in kind.types for member in _members(each)]
    return [kind]


def _mistaken(given: object, rebuilt: object) -> type | None:
    if given == rebuilt:
        return None
    if isinstance(given, dict) and isinstance(rebuilt, dict):
        if given.keys() <= rebuilt.keys():  # a dataclass, say, has its own order and defaults
            rebuilt = {key: rebuilt[key] for key in given}
        given, rebuilt = list(given.items()), list(rebuilt.items())
    if isinstance(given, list | tuple) and isinstance(rebuilt, list | tuple):
        return next(filter(None, map(_mistaken, given, rebuilt)), None)
    for one, other in ((given, rebuilt), (rebuilt, given)):
        if isinstance(one, BINARY) and isinstance(other, str):
            return type(given)
    return None
