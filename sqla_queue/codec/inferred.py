"""The type of a value that has no annotation, as JSON that can be stored beside the value.

Only types of the standard library are covered, so nothing is ever imported by a stored name.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, TypedDict
from uuid import UUID

_PLAIN = {bool, int, float, str}
_SCALARS = {each.__name__: each for each in (Decimal, UUID, datetime, date, time, timedelta, bytes)}
_OF_ONE_TYPE = {each.__name__: each for each in (list, set, frozenset)}

Shape = Any
"""`None` for plain JSON, the name of a scalar, or a container's name followed by its parts."""


class NotInferred(Exception):
    """The message names the type that stands in the way."""


def shape_of(values: Collection[Any]) -> Shape:
    """The one shape that all these values have. Any of them may be `None`."""
    present = [each for each in values if each is not None]
    kinds = set(map(type, present))
    if kinds <= _PLAIN:
        return None
    if len(kinds) > 1:
        if any(shape_of([each]) for each in present):
            raise NotInferred("a mix of types")
        return None
    shape = _shape_of_kind(kinds.pop(), present)
    return ["optional", shape] if shape and len(present) < len(values) else shape


def _shape_of_kind(kind: type, values: list[Any]) -> Shape:
    if _SCALARS.get(kind.__name__) is kind:
        return kind.__name__
    if kind is tuple and len(set(map(len, values))) == 1:
        return ["tuple", *map(shape_of, zip(*values, strict=True))]
    if kind in _OF_ONE_TYPE.values():
        item = shape_of([item for each in values for item in each])
        return [kind.__name__, item] if item or kind is not list else None
    if kind is dict:
        by_key = defaultdict(list)
        for each in values:
            for key, item in each.items():
                by_key[key].append(item)
        if all(type(key) is str for key in by_key):
            fields = {key: shape_of(items) for key, items in by_key.items()}
            return ["record", fields] if any(fields.values()) else None
        if all(type(key) is int for key in by_key):
            return ["by_number", shape_of([item for each in values for item in each.values()])]
    raise NotInferred(kind.__name__)


def annotation_of(shape: Shape) -> Any:
    if shape is None or isinstance(shape, str):
        return _SCALARS[shape] if shape else Any
    name, *parts = shape
    if name == "record":
        fields = {key: annotation_of(each) for key, each in parts[0].items()}
        return TypedDict("Record", fields, total=False)  # type: ignore[operator]
    items = tuple(map(annotation_of, parts))
    if name == "optional":
        return items[0] | None
    if name == "by_number":
        return dict[int, items[0]]  # type: ignore[valid-type]
    return (tuple if name == "tuple" else _OF_ONE_TYPE[name])[items]
