"""Comparing many values at once with what they were rebuilt as.

`exact` looks at one part of a value at a time, which is slow for a long list or many calls. Here
the values are taken apart into columns, such as one field of every item, and each column is
compared in one step. This only saves time: whatever it cannot tell is left to `exact`.
"""

import marshal
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from sqla_queue.codec import models, parts
from sqla_queue.codec.notes import Note

SIMPLE = frozenset({str, int, float, bool, type(None), bytes, UUID, date, timedelta})
"""Two equal values of one of these types cannot be told apart."""

Column = list[Any]

_MARSHALLED = frozenset({str, int, float, bool, type(None), list, tuple, dict})
_NAMELESS = frozenset({timezone, type(None)})
_hidden = attrgetter("__pydantic_private__", "__pydantic_extra__")
_fields_set = attrgetter("__pydantic_fields_set__")
_zone, _fold = attrgetter("tzinfo"), attrgetter("fold")


def shared_note(given: Column, rebuilt: Column) -> Note | None:
    """The one note that turns each of `rebuilt` into its `given`, or `None` if none is found."""
    if not given or len(given) != len(rebuilt):
        return None if given or rebuilt else {}
    if type(given[0]) in _MARSHALLED and _are_same_builtins(given, rebuilt):
        return {}
    kinds = list(map(type, given))
    if kinds != list(map(type, rebuilt)):
        return None
    if kinds.count(kinds[0]) == len(kinds):
        return _comparison(kinds[0])(given, rebuilt)
    # No note changes a `None`, so it needs no column.
    notes = [
        shared_note(*([x for x in column if type(x) is kind] for column in (given, rebuilt)))
        for kind in set(kinds) - {type(None)}
    ]
    return notes[0] if notes.count(notes[0]) == len(notes) else None


def _are_same_builtins(given: Any, rebuilt: Any) -> bool:
    """Unlike `==`, marshal tells 1 from 1.0 and a tuple from a list, and it takes no subclass."""
    try:  # later versions of the format also record which objects are shared
        return marshal.dumps(given, 2) == marshal.dumps(rebuilt, 2)
    except ValueError:
        return False


@lru_cache(maxsize=1024)
def _comparison(kind: type) -> Callable[[Column, Column], Note | None]:
    if kind in SIMPLE or issubclass(kind, Enum):
        return _for_scalars
    known = {Decimal: _for_decimals, datetime: _for_times, list: _for_lists, dict: _for_dicts}
    return known.get(kind) or (_for_models if models.is_model(kind) else _for_records)


def _for_scalars(given: Column, rebuilt: Column) -> Note | None:
    return {} if given == rebuilt else None


def _for_decimals(given: Column, rebuilt: Column) -> Note | None:
    return {} if _agree(str, given, rebuilt) else None


def _for_times(given: Column, rebuilt: Column) -> Note | None:
    # A time in a skipped or repeated hour equals none in another zone, so it is left to `exact`.
    if given != rebuilt or any(map(_fold, given)):
        return None
    zone, *others = zones = list(map(_zone, given))
    arrived = list(map(_zone, rebuilt))
    # Pydantic's offsets equal a named zone that never changes, such as Etc/GMT+1.
    if zones == arrived and (
        _NAMELESS.issuperset(map(type, zones)) or _agree(type, zones, arrived)
    ):
        return {}
    if type(zone) is not ZoneInfo or not zone.key or others.count(zone) < len(others):
        return None
    try:
        return {"zone": zone.key} if ZoneInfo(zone.key) is zone else None
    except (KeyError, ValueError):  # it was read from a file, under a name of the caller's choice
        return None


def _for_lists(given: Column, rebuilt: Column) -> Note | None:
    if len(given) == 1:
        note = shared_note(given[0], rebuilt[0])
    elif _agree(len, given, rebuilt):
        note = shared_note(_joined(given), _joined(rebuilt))
    else:
        return None
    return note and {"every": note}


def _for_dicts(given: Column, rebuilt: Column) -> Note | None:
    if not _agree(len, given, rebuilt):
        return None
    for part in (dict.keys, dict.values):
        if shared_note(_joined(map(part, given)), _joined(map(part, rebuilt))) != {}:
            return None
    return {}


def _for_records(given: Column, rebuilt: Column) -> Note | None:
    names = parts.field_names(given[0])
    if names and hasattr(given[0], "__dict__"):
        attributes = list(map(vars, given))
        is_all = tuple(attributes[0]) == names  # no field is in a slot
        if is_all and _are_same_builtins(attributes, list(map(vars, rebuilt))):
            return {}
        undeclared = set().union(*attributes).difference(names)
        if undeclared and any(map(parts.lost_attribute, given, rebuilt)):
            return None
    return _for_fields(names, attrgetter, given, rebuilt)


def _for_fields(
    names: tuple[str, ...] | None, getter: Callable[..., Any], given: Column, rebuilt: Column
) -> Note | None:
    if not names:
        return None
    notes = {}
    try:
        # For one small record, a single comparison of all its fields is the quickest.
        if len(given) == 1 and _are_same_builtins(*map(getter(*names), given + rebuilt)):
            return {}
        for name in names:
            field = getter(name)
            if (note := shared_note(list(map(field, given)), list(map(field, rebuilt)))) is None:
                return None
            if note:
                notes[name] = note
    except (AttributeError, KeyError):  # a field that was never set
        return None
    return {"parts": notes} if notes else {}


def _for_models(given: Column, rebuilt: Column) -> Note | None:
    if any(map(any, map(_hidden, given))):
        return None
    # The fields are not read as attributes, since a deprecated one would warn.
    names = parts.field_names(given[0])
    note = _for_fields(names, itemgetter, list(map(vars, given)), list(map(vars, rebuilt)))
    if note is None:
        return None
    unset, *others = map(set.difference, map(_fields_set, rebuilt), map(_fields_set, given))
    if others.count(unset) < len(others):
        return None
    return note | {"unset": sorted(unset)} if unset else note


def _agree(measure: Callable[[Any], object], given: Column, rebuilt: Column) -> bool:
    return list(map(measure, given)) == list(map(measure, rebuilt))


def _joined(collections: Iterable[Iterable[Any]]) -> Column:
    return list(chain.from_iterable(collections))
