"""The quick way to encode many calls whose arguments are all scalars of their annotated types."""

from collections.abc import Mapping, Sequence, Set
from datetime import date, timedelta
from decimal import Decimal
from operator import itemgetter
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin
from uuid import UUID

from sqla_queue.codec import hints, jsonb

_PLAIN: frozenset[type] = frozenset({int, str, bool, NoneType})
_REBUILT = frozenset({UUID, date, timedelta, bytes, Decimal})


def safe_types(annotation: Any) -> frozenset[type]:
    """The types of which every value is sure to arrive unchanged under this annotation."""
    if annotation is hints.UNANNOTATED or annotation is Any:
        return _PLAIN
    is_union = get_origin(annotation) in (Union, UnionType)
    named = get_args(annotation) if is_union else (annotation,)
    if not all(type(each) is type for each in named):
        return frozenset()
    types = frozenset(named)
    is_one_kind = len(types - {NoneType}) == 1 and types <= _PLAIN | _REBUILT
    return types if types <= _PLAIN or is_one_kind else frozenset()


def encode_lines(
    many: Sequence[Mapping[str, object]],
    safe: Mapping[str, frozenset[type]],
    required: Set[str],
    max_size: int,
) -> bytes | None:
    """One line for each call, or `None` unless every argument is known and of a safe type.

    Raises `KeyError` if a call lacks a required argument.
    """
    unchecked = sum(map(len, many))
    for name in sorted(safe, key=required.__contains__, reverse=True):
        if name not in required and not unchecked:
            break
        calls = many if name in required else [call for call in many if name in call]
        if not safe[name].issuperset(map(type, map(itemgetter(name), calls))):
            return None
        unchecked -= len(calls)
    if unchecked:
        return None
    lines = jsonb.encoder.encode_lines(many)
    return lines if jsonb.lines_fit(lines, max_size) and b"\\u0000" not in lines else None
