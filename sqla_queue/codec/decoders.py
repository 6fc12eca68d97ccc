"""Decoders for annotations, including those that msgspec refuses.

msgspec takes a union only if the JSON alone shows which alternative is meant, so not `Mail | Sms`
or `str | UUID`. Such a union, and a class that holds one, is replaced by a stand-in class,
which msgspec leaves to a hook. So are the enums and literals that it doesn't take.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, Literal, get_args, get_origin

import msgspec

from sqla_queue.codec import hints, jsonb

Decode = Callable[[str | bytes], Any]


class _StandIn(type):
    rebuild: Callable[[object], object]

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks what a hook returns against the annotation


class Decoders:
    """Makes the decoders of one task."""

    def __init__(self) -> None:
        self._members: dict[Any, Decode] = {}
        self._records: dict[Any, _StandIn] = {}

    def decoder(self, annotation: Any) -> Decode:
        return self.json_decoder(annotation).decode

    def for_member(self, member: Any) -> Decode:
        """The decoder of one alternative of a union, which may be inside a pydantic model."""
        if member not in self._members:
            self._members[member] = self.decoder(member)
        return self._members[member]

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
            if get_origin(first) is Literal:
                return _one_of(get_args(first))
            if isinstance(first, type) and issubclass(first, Enum):
                return _one_of(list(first))
            if _keywords(hints.class_of(first)):
                return self._records.get(first) or self._record(first)
            if (origin := get_origin(first)) is None:
                raise
            return origin[tuple(x if x is ... else self.adapted(x) for x in get_args(first))]
        return annotation

    def _union(self, alternatives: list[Any]) -> _StandIn:
        decoders = [self.decoder(each) for each in alternatives]
        expected = " | ".join(map(name_of, alternatives))
        return _stand_in(partial(_best_fit, decoders, expected))

    def _record(self, hint: Any) -> _StandIn:
        cls, annotations = hints.class_of(hint), hints.fields_of(hint)
        keywords, (spelled, options) = _keywords(cls), _layout(cls)
        # The stand-in is known before its fields are adapted, since a field may name the class.
        self._records[hint] = _stand_in(lambda value: _build(cls, keywords, decode(_encode(value))))
        fields = [(x, self.adapted(annotations.get(x, Any)), msgspec.UNSET) for x in keywords]
        decode = self.decoder(msgspec.defstruct(cls.__name__, fields, rename=spelled, **options))
        return self._records[hint]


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


def _one_of(choices: Sequence[object]) -> _StandIn:
    written = [(msgspec.json.decode(_encode(each)), each) for each in choices]

    def choose(value: object) -> object:
        for text, choice in written:
            if text == value:
                return choice
        raise ValueError(f"Invalid enum value {value!r:.80}")

    return _stand_in(choose)


def _keywords(cls: Any) -> dict[str, str]:
    """The keyword by which a record's constructor takes each field. Empty for other classes."""
    if hasattr(cls, "__attrs_attrs__"):
        return {each.name: each.alias for each in cls.__attrs_attrs__ if each.init}
    if dataclasses.is_dataclass(cls):
        return {each.name: each.name for each in dataclasses.fields(cls) if each.init}
    if hints.is_typed_dict(cls):
        return {name: name for name in hints.fields_of(cls)}
    return {name: name for name in getattr(cls, "__struct_fields__", getattr(cls, "_fields", ()))}


def _layout(cls: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """How a record is written: its fields' names in JSON, and the options of a struct like it."""
    if not issubclass(cls, msgspec.Struct):
        return {}, {"array_like": issubclass(cls, tuple)}
    options = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
    spelled = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
    return spelled, {name: getattr(cls.__struct_config__, name) for name in options}


def _build(cls: Any, keywords: dict[str, str], fields: msgspec.Struct) -> object:
    read = msgspec.structs.asdict(fields)
    given = {keywords[name]: value for name, value in read.items() if value is not msgspec.UNSET}
    for name in getattr(cls, "__required_keys__", set()) - given.keys():
        raise ValueError(f"Object missing required field `{name}`")
    return cls(**given)


def _rebuild(annotation: Any, value: Any) -> object:
    if isinstance(annotation, _StandIn):
        return annotation.rebuild(value)
    return jsonb.from_builtin(annotation, value)


_encode = jsonb.argument_encoder.encode
