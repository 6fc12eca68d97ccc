"""Decoders for annotations, including those that msgspec refuses.

msgspec takes a union only if the JSON alone shows which alternative is meant, so not `Mail | Sms`
or `str | UUID`. Such a union, and a class that holds one, is replaced by a stand-in class,
which msgspec leaves to a hook.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args, get_origin

import msgspec

from sqla_queue.codec import hints, jsonb

Decode = Callable[[str | bytes], Any]


class _StandIn(type):
    rebuild: Callable[[object], object]

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks what a hook returns against the annotation


class Decoders:
    """Makes the decoders of one task, and knows the alternatives of its unions by name."""

    def __init__(self) -> None:
        self.alternatives: dict[str, Decode] = {}
        self._records: dict[type, _StandIn] = {}

    def decoder(self, annotation: Any) -> Decode:
        return self.json_decoder(annotation).decode

    def json_decoder(self, annotation: Any) -> msgspec.json.Decoder[Any]:
        return msgspec.json.Decoder(self.adapted(annotation), dec_hook=_rebuild)

    def adapted(self, annotation: Any) -> Any:
        """An annotation that msgspec takes. Raises `TypeError` or `NameError` if there is none."""
        try:
            msgspec.json.Decoder(annotation)
        except (TypeError, NameError):
            first, *others = alternatives = hints.members(annotation)
            if others:
                return self._union(alternatives)
            if isinstance(first, type) and _field_names(first):
                return self._records.get(first) or self._record(first)
            if (origin := get_origin(first)) is None:
                raise
            return origin[tuple(x if x is ... else self.adapted(x) for x in get_args(first))]
        return annotation

    def _union(self, alternatives: list[Any]) -> _StandIn:
        decoders = [self.decoder(each) for each in alternatives]
        self.alternatives.update(zip(map(name_of, alternatives), decoders, strict=True))
        expected = " | ".join(map(name_of, alternatives))
        return _stand_in(partial(_best_fit, decoders, expected))

    def _record(self, cls: Any) -> _StandIn:
        # The stand-in is known before its fields are adapted, since a field may name the class.
        self._records[cls] = _stand_in(lambda value: _build(cls, decode(_encode(value))))
        annotations = hints.fields_of(cls)
        fields = [
            (name, self.adapted(annotations.get(name, Any)), msgspec.UNSET)
            for name in _field_names(cls)
        ]
        decode = self.decoder(
            msgspec.defstruct(cls.__name__, fields, array_like=issubclass(cls, tuple))
        )
        return self._records[cls]


def name_of(alternative: Any) -> str:
    """What a payload calls one alternative of a union. It survives a move to another module."""
    name = str(getattr(hints.class_of(alternative), "__name__", alternative))
    inner = ", ".join(map(name_of, get_args(alternative)))
    return f"{name}[{inner}]" if inner else name


def _stand_in(rebuild: Callable[[object], object]) -> _StandIn:
    return _StandIn("StandIn", (), {"rebuild": staticmethod(rebuild)})


def _best_fit(decoders: list[Decode], expected: str, value: object) -> object:
    """The first alternative that keeps all of the value, or else the one that keeps most of it."""
    text, fits = _encode(value), []
    for decode in decoders:
        with suppress(msgspec.ValidationError):
            rebuilt = decode(text)
            if (kept := msgspec.json.decode(_encode(rebuilt))) == value:
                return rebuilt
            are_objects = isinstance(kept, dict) and isinstance(value, dict)
            fits.append((len(kept.keys() & value) if are_objects else 0, rebuilt))
    if not fits:
        raise ValueError(f"Expected `{expected}`")
    return max(fits, key=lambda fit: fit[0])[1]


def _field_names(cls: Any) -> list[str]:
    """What the constructor of a dataclass, a NamedTuple or a TypedDict takes."""
    if dataclasses.is_dataclass(cls):
        return [each.name for each in dataclasses.fields(cls) if each.init]
    return list(hints.fields_of(cls) if hints.is_typed_dict(cls) else getattr(cls, "_fields", ()))


def _build(cls: Any, fields: msgspec.Struct) -> object:
    given = {k: v for k, v in msgspec.structs.asdict(fields).items() if v is not msgspec.UNSET}
    for name in getattr(cls, "__required_keys__", set()) - given.keys():
        raise ValueError(f"Object missing required field `{name}`")
    return cls(**given)


def _rebuild(annotation: Any, value: Any) -> object:
    if isinstance(annotation, _StandIn):
        return annotation.rebuild(value)
    return jsonb.from_builtin(annotation, value)


_encode = jsonb.argument_encoder.encode
