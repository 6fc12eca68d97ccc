"""Taking any argument apart into named parts, and putting changed parts back."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from sqla_queue.codec import jsonb, models

COLLECTIONS = (list, tuple, set, frozenset, deque)

_DATA = frozenset({*COLLECTIONS, dict, str, bytes, int, float, bool, Decimal, type(None)})

KEY = "key:"
"""Before a key's name, this names the key itself, as opposed to its value."""


def field_names(value: Any) -> tuple[str, ...] | None:
    """The fields of a dataclass, or of a msgspec, attrs or pydantic model. Otherwise `None`."""
    return _field_names(value.__class__)


@lru_cache(maxsize=1024)
def _field_names(cls: Any) -> tuple[str, ...] | None:
    if issubclass(cls, msgspec.Struct):
        return tuple(cls.__struct_fields__)
    if dataclasses.is_dataclass(cls):
        return tuple(each.name for each in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(each.name for each in cls.__attrs_attrs__)
    return tuple(cls.model_fields) if models.is_model(cls) else None


def fields(value: Any) -> dict[str, Any] | None:
    if (names := field_names(value)) is None:
        return None
    if models.is_model(value):  # which keeps a cached property beside its fields
        return {k: v for k, v in vars(value).items() if k in names} | (value.model_extra or {})
    return {name: getattr(value, name, msgspec.UNSET) for name in names}


def lost_attribute(given: Any, rebuilt: Any) -> str | None:
    """An attribute of a record that is not a field, and that `rebuilt` cannot make up for."""
    cls, arrived = given.__class__, getattr(rebuilt, "__dict__", {})
    attributes: dict[str, Any] = getattr(given, "__dict__", {})
    declared = _field_names(cls) or ()
    for name, value in attributes.items():
        if name in declared or name.startswith(("__", "_attrs_")):
            continue
        if hasattr(getattr(cls, name, None), "__get__"):  # a cached property
            continue
        if name not in arrived:
            return name
        # What the constructor computes may differ, as a timestamp does. But a value that it only
        # left empty, or that it took from an `InitVar`, is the caller's.
        if type(made := arrived[name]) in _DATA and not name.startswith("_"):
            is_callers = not made or _has_init_vars(cls)
            if is_callers and (type(value) not in _DATA or value != made):
                return name
    return None


@lru_cache(maxsize=1024)
def _has_init_vars(cls: Any) -> bool:
    return any("InitVar" in str(x.type) for x in getattr(cls, "__dataclass_fields__", {}).values())


def parts(value: Any) -> dict[str, Any] | None:
    """What a value holds, under names that a trip through JSONB keeps. `None` for a scalar."""
    if isinstance(value, list | tuple | deque):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, set | frozenset):
        return {name_of_key(item): item for item in value}
    if isinstance(value, dict):
        keys = {KEY + name_of_key(key): key for key in value if type(key) is not str}
        return keys | {name_of_key(key): item for key, item in value.items()}
    return fields(value)


def replaced(value: Any, changed: Mapping[str, Any]) -> Any:
    """`value` with some of its parts exchanged. A model or dataclass is changed in place."""
    if isinstance(value, COLLECTIONS):
        items = {**(parts(value) or {}), **changed}.values()
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        entries = [(key, name_of_key(key), item) for key, item in value.items()]
        value.clear()
        for key, name, item in entries:
            new_key = key if type(key) is str else changed.get(KEY + name, key)
            value[new_key] = changed.get(name, item)
        return value
    for name, item in changed.items():
        if isinstance(value, msgspec.Struct):
            msgspec.structs.force_setattr(value, name, item)
        elif name in (getattr(value, "model_extra", None) or ()):
            value.model_extra[name] = item
        else:
            object.__setattr__(value, name, item)  # the class may be frozen
    return value


def canonical(value: object) -> object:
    """A form with only text for keys and no sets, so that it can always be sorted."""
    inner = parts(value)
    return value if inner is None else {name: canonical(part) for name, part in inner.items()}


def name_of_key(key: object) -> str:
    if type(key) is str:
        return key
    if isinstance(key, frozenset):
        return str(sorted(map(name_of_key, key)))
    text = jsonb.argument_encoder.encode(key)
    return msgspec.json.decode(text, type=str) if text.startswith(b'"') else text.decode()
