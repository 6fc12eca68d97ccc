"""JSON that is certain to fit a JSONB column and to come back with its meaning."""

import math
import re
from pathlib import PurePath
from typing import Any

import msgspec

DEFAULT_MAX_SIZE = 1024 * 1024
MAX_DEPTH = 100

_UNSTORABLE_CHARACTER = re.compile("[\x00\ud800-\udfff]")


class Unstorable(ValueError):
    """The value cannot be kept as JSONB. The message completes "the value ..."."""


class TooLarge(Unstorable):
    pass


def encode(value: object, max_size: int = DEFAULT_MAX_SIZE) -> bytes:
    """Encode `value`, or raise `Unstorable` where the server would abort the transaction."""
    try:
        encoded = encoder.encode(value)
        if len(encoded) > max_size:
            raise TooLarge(f"takes {len(encoded):,} bytes as JSON, over the {max_size:,} allowed")
        if needs_checking(encoded, max_size):
            _inspect(msgspec.to_builtins(value, enc_hook=_to_builtin))
    except Unstorable:
        raise
    except UnicodeEncodeError:
        raise Unstorable("holds a lone surrogate, which is not valid Unicode") from None
    except RecursionError:
        raise Unstorable(f"contains itself or is nested over {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        raise Unstorable(f"cannot be written as JSON: {error}") from None
    return encoded


def needs_checking(encoded: bytes, max_size: int, *, values: int = 1) -> bool:
    """Whether encoded JSON may hold something that JSONB refuses or changes.

    This cheap test clears most values. NaN and infinities are encoded as null, so any null needs a
    closer look. `values` is the number of objects in `encoded`.
    """
    if len(encoded) > max_size or b"null" in encoded or b"\\u0000" in encoded:
        return True
    nested = encoded.count(b"[") + encoded.count(b"{") - values
    return nested >= MAX_DEPTH


def storable_text(text: str, max_length: int) -> str:
    """`text` with what PostgreSQL rejects spelled out, and its middle cut if it is too long."""
    if len(text) > max_length:
        half = max_length // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
    return _UNSTORABLE_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def is_storable_text(text: str) -> bool:
    return _UNSTORABLE_CHARACTER.search(text) is None


def decoder(annotation: Any) -> msgspec.json.Decoder[Any]:
    """A decoder that rebuilds and validates values of the annotated type."""
    return msgspec.json.Decoder(annotation, dec_hook=_from_builtin)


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
    if hasattr(value, "model_dump_json"):  # pydantic, without importing it
        dumped = value.model_dump_json(by_alias=True, round_trip=True)
        if dict(type(value).model_validate_json(dumped)) != dict(value):
            raise TypeError(
                f"{type(value).__name__} changes on its way through JSON, "
                "as secret, excluded and NaN fields do; pass plain values"
            )
        return msgspec.json.decode(dumped)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    for builtin in (int, float):
        if isinstance(value, builtin):
            return builtin(value)
    raise TypeError(
        f"{type(value).__name__} is not supported; pass plain values, a dataclass, "
        "a msgspec or pydantic model, or a mapped instance as an argument of its own"
    )


def _from_builtin(annotation: Any, value: Any) -> object:
    if hasattr(annotation, "model_validate_json"):
        return annotation.model_validate_json(encoder.encode(value))
    if issubclass(annotation, PurePath | str | int | float):
        return annotation(value)
    return value


encoder = msgspec.json.Encoder(enc_hook=_to_builtin)
