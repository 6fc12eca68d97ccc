"""Column values, keys and durations, from what somebody typed."""

import enum
import json
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from sqlalchemy import BigInteger, Column, Enum, Integer, SmallInteger, TypeDecorator, Uuid
from sqlalchemy.types import JSON, TypeEngine

from sqla_queue.codec.jsonb import storable_text
from sqla_queue.durations import LONGEST
from sqla_queue.errors import ArgumentError
from sqla_queue.schema.columns import Key, QueueColumns

_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
_READERS: dict[type, tuple[Any, str]] = {
    bool: (lambda typed: _TRUTHS[typed.lower()], "true or false"),
    int: (int, "a whole number"),
    float: (float, "a number"),
    Decimal: (Decimal, "a number"),
    UUID: (UUID, "a UUID"),
    date: (date.fromisoformat, "a date such as 2030-01-31"),
    time: (time.fromisoformat, "a time such as 09:30"),
    datetime: (datetime.fromisoformat, "a time such as 2030-01-31T09:30+01:00"),
    bytes: (bytes.fromhex, "hexadecimal digits"),
    dict: (json.loads, "JSON"),
    list: (json.loads, "a JSON list"),
}

_SPELLINGS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w wk wks week weeks",
}
_UNITS = {name: seconds for seconds, names in _SPELLINGS.items() for name in names.split()}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:,?\s*(?:and\s+)?)")


def duration_from_text(typed: str) -> float:
    """Seconds, from `30`, `30s`, `5m`, `1.5h`, `1h30m` or `7 days`."""
    text = typed.strip().lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ArgumentError(f"{typed!r:.80} is not a duration such as 30s, 5m, 1.5h or '7 days'")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds > LONGEST:
        raise ArgumentError(f"{typed!r:.80} is more than 100 years")
    return seconds


def checked_text(typed: str, what: str) -> str:
    if storable_text(typed, len(typed) + 1) != typed:
        raise ArgumentError(f"{what} holds a character that PostgreSQL cannot store")
    return typed


def value_from_text(column: Column[Any], typed: str) -> Any:
    """What `typed` means for this column. A time without an offset is in UTC."""
    checked_text(typed, column.name)
    type_ = column.type.impl_instance if isinstance(column.type, TypeDecorator) else column.type
    if isinstance(type_, Enum):
        return _member(column, type_, typed)
    kind = UUID if isinstance(type_, Uuid) else _python_type(column.type) or _python_type(type_)
    if kind not in _READERS:
        return typed
    read, expected = _READERS[kind]
    try:
        value = read(typed.strip())
    except (ValueError, KeyError, ArithmeticError):
        raise ArgumentError(f"{column.name} takes {expected}, not {typed!r:.80}") from None
    if isinstance(type_, Integer) and isinstance(value, int) and not is_in_range(type_, value):
        raise ArgumentError(f"{typed:.80} is out of range for {column.name}")
    if isinstance(type_, Uuid) and not type_.as_uuid:
        return str(value)
    if isinstance(value, datetime) and not value.tzinfo and getattr(type_, "timezone", False):
        return value.replace(tzinfo=UTC)
    return value


def is_in_range(type_: Integer, value: int) -> bool:
    bits = 63 if isinstance(type_, BigInteger) else 15 if isinstance(type_, SmallInteger) else 31
    return -(1 << bits) <= value < 1 << bits


def key_from_text(c: QueueColumns, typed: str) -> Key:
    """The reverse of `key_as_text`. The parts of a composite key may also be joined by commas."""
    parts = [typed] if len(c.keys) == 1 else typed.strip().strip("()").split(",")
    if len(c.keys) > 1 and typed.lstrip().startswith("["):
        with suppress(ValueError):
            parts = [str(part) for part in json.loads(typed)]
    if len(parts) != len(c.keys):
        names = ",".join(column.name for column in c.keys)
        raise ArgumentError(f"A row of {c.table.name} is named by {names}, not by {typed!r:.80}")
    return tuple(map(value_from_text, c.keys, parts))


def key_as_text(job_id: Any) -> str:
    """A `JobRecord.id` for a command line or a URL."""
    if not isinstance(job_id, tuple):
        return _as_text(job_id)
    parts = [_as_text(part) for part in job_id]
    is_plain = not any(set(part) & set(",()[] ") for part in parts)
    return ",".join(parts) if is_plain else json.dumps(parts)


def _as_text(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, datetime):
        return value.isoformat()
    return value.hex() if isinstance(value, bytes) else str(value)


def _python_type(type_: TypeEngine[Any]) -> type | None:
    if isinstance(type_, JSON):
        return dict
    try:
        return None if type_.python_type is object else type_.python_type
    except NotImplementedError:
        return None


def _member(column: Column[Any], type_: Enum, typed: str) -> Any:
    choices: dict[str, Any] = {name: name for name in type_.enums}
    if type_.enum_class:
        choices = {name: each for each in type_.enum_class for name in (each.name, str(each.value))}
    folded = {name.casefold(): member for name, member in choices.items()}
    member = choices.get(typed, folded.get(typed.strip().casefold()))
    if member is None:
        raise ArgumentError(f"{column.name} is one of {', '.join(type_.enums)}, not {typed!r:.80}")
    return member
