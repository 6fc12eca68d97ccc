"""JSON that is certain to fit a JSONB column and to come back with its meaning."""

import math
import re
from collections import deque
from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from sqla_queue.codec import models

DEFAULT_MAX_SIZE = 1024 * 1024
MAX_DEPTH = 100

_WRITTEN_AS_TEXT = (PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network, ZoneInfo)
_UNSTORABLE_CHARACTER = re.compile("[\x00\ud800-\udfff]")
_MAY_HOLD_LARGE_FLOAT = re.compile(rb"e\+?[0-9]{2,3}(?:[],}]|$)")
_TEXT_OR_LARGE_FLOAT = re.compile(rb'"(?:[^"\\]+|\\.)*+"|(?<![0-9.])([0-9.]++e\+?[0-9]+)')


class Unstorable(ValueError):
    """The value cannot be kept as JSONB. The message completes "the value ..."."""


class TooLarge(Unstorable):
    pass


def encode(value: object, max_size: int = DEFAULT_MAX_SIZE, *, is_argument: bool = False) -> bytes:
    """Encode `value`, or raise `Unstorable` where the server would abort the transaction."""
    writer = argument_encoder if is_argument else encoder
    try:
        encoded = writer.encode(value)
        if _MAY_HOLD_LARGE_FLOAT.search(encoded):
            encoded = _TEXT_OR_LARGE_FLOAT.sub(_with_fraction, encoded)
        if len(encoded) > max_size:
            raise TooLarge(f"takes {len(encoded):,} bytes as JSON, over the {max_size:,} allowed")
        if _needs_checking(encoded):
            _inspect(msgspec.to_builtins(value, enc_hook=writer.enc_hook))
    except Unstorable:
        raise
    except UnicodeEncodeError:
        raise Unstorable("holds a lone surrogate, which is not valid Unicode") from None
    except RecursionError:
        raise Unstorable(f"contains itself or is nested over {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        raise Unstorable(f"cannot be written as JSON: {error}") from None
    return encoded


def encode_lines(many: Sequence[object], max_size: int) -> bytes:
    """Encode the arguments of many calls, one a line. Raises as `encode` or msgspec does."""
    lines = argument_encoder.encode_lines(many)
    if lines.count(b"\n") > len(many):
        raise Unstorable("holds raw JSON with a line break")
    if len(lines) > max_size or _needs_checking(lines, values=len(many)):
        for value, line in zip(many, lines.split(b"\n"), strict=False):
            if len(line) > max_size or _needs_checking(line):
                encode(value, max_size, is_argument=True)
    if _MAY_HOLD_LARGE_FLOAT.search(lines):
        return b"".join(encode(value, max_size, is_argument=True) + b"\n" for value in many)
    return lines


def lines_fit(lines: bytes, max_size: int) -> bool:
    return len(lines) <= max_size or max(map(len, lines.split(b"\n"))) <= max_size


def _needs_checking(encoded: bytes, *, values: int = 1) -> bool:
    """Whether encoded JSON may hold something that JSONB refuses or changes.

    This cheap test clears most values. NaN and infinities are encoded as null, so any null needs a
    closer look. `values` is the number of objects in `encoded`.
    """
    if b"null" in encoded or b"\\u0000" in encoded:
        return True
    return encoded.count(b"[") + encoded.count(b"{") - values >= MAX_DEPTH


def _with_fraction(found: re.Match[bytes]) -> bytes:
    """JSONB writes 6e23 out in digits, which read as an int, but it keeps a given `.0`."""
    if found[1] is None:
        return found[0]
    digits = f"{Decimal(found[1].decode()):f}".encode()
    return digits if b"." in digits else digits + b".0"


def storable_text(text: str, max_length: int) -> str:
    """`text` with what PostgreSQL rejects spelled out, and its middle cut if it is too long."""
    if len(text) > max_length:
        half = max_length // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
    return _UNSTORABLE_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def is_storable_text(text: str) -> bool:
    return _UNSTORABLE_CHARACTER.search(text) is None


def _inspect(value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str):
        if "\x00" in value:
            raise Unstorable("holds a NUL character, which JSONB cannot store; pass bytes instead")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise Unstorable(f"holds {value}, which JSON cannot express; pass None or a Decimal")
    elif isinstance(value, dict):
        for key, item in value.items():
            _inspect(key, depth)
            _inspect(item, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            _inspect(item, depth + 1)


def _to_builtin(value: Any) -> object:
    if models.is_model(value):
        dumped, is_equal = models.dump(value)
        if not is_equal:
            raise TypeError(
                f"{type(value).__name__} changes on its way through JSON, "
                "as secret, excluded and NaN fields do; pass plain values"
            )
        return msgspec.json.decode(dumped)
    if isinstance(value, tuple | frozenset):  # msgspec asks about these only as keys
        raise TypeError(f"a {type(value).__name__} cannot be a dict's key; pass a list of pairs")
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, datetime):  # a subclass, such as pendulum's or freezegun's
        return datetime.combine(datetime.date(value), datetime.timetz(value))
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    for builtin in (int, float):
        if isinstance(value, builtin):
            return builtin(value)
    if getattr(value, "shape", None) == () and type(item := value.item()) in (bool, int, float):
        return item  # a scalar of numpy
    if hasattr(value, "__index__") and not hasattr(value, "shape"):
        return value.__index__()
    raise TypeError(
        f"{type(value).__name__} is not supported; pass plain values, a dataclass, "
        "a msgspec or pydantic model, or a mapped instance as an argument of its own"
    )


def _argument_to_builtin(value: Any) -> object:
    # Arguments are compared with what arrives later on, and more exactly than `==` does.
    if models.is_model(value):
        return msgspec.json.decode(models.dump(value)[0])
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if isinstance(value, deque):
        return list(value)
    return models.dump_value(value) if models.is_value_type(type(value)) else _to_builtin(value)


def from_builtin(annotation: Any, value: Any) -> object:
    """Rebuild a value of a type that msgspec doesn't know."""
    if models.is_model(annotation):
        return models.load(annotation, encoder.encode(value))
    if isinstance(annotation, type) and issubclass(
        annotation, (*_WRITTEN_AS_TEXT, str, int, float)
    ):
        try:
            return annotation(value)
        except ZoneInfoNotFoundError:
            raise ValueError(f"Unknown time zone {value!r:.80}") from None
    return value


encoder = msgspec.json.Encoder(enc_hook=_to_builtin)
argument_encoder = msgspec.json.Encoder(enc_hook=_argument_to_builtin)
