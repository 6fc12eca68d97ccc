"""Taking any argument apart into named parts, and putting changed parts back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from sqla_queue.codec import jsonb, models

COLLECTIONS = (list, tuple, set, frozenset)

KEY = "key:"
"""Before a key's name, this names the key itself, as opposed to its value."""


def fields(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, or of a msgspec, attrs or pydantic model. Otherwise `None`."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        declared: Any = dataclasses.fields(value)
    elif (declared := getattr(value, "__attrs_attrs__", None)) is None:
        if not models.is_model(value):
            return None
        known = type(value).model_fields  # a cached property is kept beside the fields
        return {k: v for k, v in vars(value).items() if k in known} | (value.model_extra or {})
    return {each.name: getattr(value, each.name, msgspec.UNSET) for each in declared}


def parts(value: Any) -> dict[str, Any] | None:
    """What a value holds, under names that a trip through JSONB keeps. `None` for a scalar."""
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, set | frozenset):
        return {_name(item): item for item in value}
    if isinstance(value, dict):
        keys = {KEY + _name(key): key for key in value if type(key) is not str}
        return keys | {_name(key): item for key, item in value.items()}
    return fields(value)


def replaced(value: Any, changed: Mapping[str, Any]) -> Any:
    """`value` with some of its parts exchanged. A model or dataclass is changed in place."""
    if isinstance(value, COLLECTIONS):
        items = {**(parts(value) or {}), **changed}.values()
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        entries = [(key, _name(key), item) for key, item in value.items()]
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


def _name(key: object) -> str:
    if type(key) is str:
        return key
    if isinstance(key, frozenset):
        return str(sorted(map(_name, key)))
    text = jsonb.argument_encoder.encode(key)
    return msgspec.json.decode(text, type=str) if text.startswith(b'"') else text.decode()
