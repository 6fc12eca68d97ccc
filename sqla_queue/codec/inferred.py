"""The type of a value that has no annotation, as JSON that can be stored beside the value.

Only types of the standard library are covered, so nothing is ever imported by a stored name.
"""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, TypedDict
from uuid import UUID

_PLAIN = (type(None), bool, int, float, str)
_SCALARS = {each.__name__: each for each in (Decimal, UUID, datetime, date, time, timedelta, bytes)}
_OF_ONE_TYPE = {each.__name__: each for each in (list, set, frozenset)}

Shape = Any
"""`None` for plain JSON, the name of a scalar, or a container's name followed by its parts."""


class NotInferred(Exception):
    """The message names the type that stands in the way."""


def shape_of(value: Any) -> Shape:
    kind = type(value)
    if kind in _PLAIN:
        return None
    if _SCALARS.get(kind.__name__) is kind:
        return kind.__name__
    if kind is tuple:
        return ["tuple", *map(shape_of, value)]
    if kind is dict and all(type(key) is str for key in value):
        fields = {key: shape_of(item) for key, item in value.items()}
        return ["record", fields] if any(fields.values()) else None
    if kind is dict and {*map(type, value)} == {int}:
        return ["by_number", _shared(value.values())]
    if kind in _OF_ONE_TYPE.values():
        item = _shared(value)
        return [kind.__name__, item] if item or kind is not list else None
    raise NotInferred(kind.__name__)


def _shared(values: Any) -> Shape:
    first, *others = [*map(shape_of, values)] or [None]
    if any(each != first for each in others):
        raise NotInferred("a mix of types")
    return first


def annotation_of(shape: Shape) -> Any:
    if shape is None or isinstance(shape, str):
        return _SCALARS[shape] if shape else Any
    name, *parts = shape
    if name == "record":
        fields = {key: annotation_of(each) for key, each in parts[0].items()}
        return TypedDict("Record", fields)  # type: ignore[operator]
    items = tuple(map(annotation_of, parts))
    if name == "by_number":
        return dict[int, items[0]]  # type: ignore[valid-type]
    return (tuple if name == "tuple" else _OF_ONE_TYPE[name])[items]
