"""Decoders for annotations, including those that msgspec refuses.

msgspec takes a union only if the JSON alone shows which alternative is meant, so not `Mail | Sms`
or `str | UUID`. Such a union, and a class that holds one, is replaced by a stand-in class,
which msgspec leaves to a hook. So are the enums, literals and aliases that it doesn't take, and the
classes that it cannot rebuild, such as `deque` and pydantic's `AwareDatetime`.
"""

import dataclasses
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from enum import Enum
from functools import partial
from os import PathLike
from pathlib import Path
from types import GenericAlias, NoneType
from typing import Any, Literal, get_args, get_origin

import msgspec

from sqla_queue.codec import hints, jsonb, models

Decode = Callable[[str | bytes], Any]

_BUILT_FROM = {deque: list, OrderedDict: dict, Counter: dict}
_JSON = {dict, list, str, int, float, bool, NoneType}
# A time that lay ahead at the call may have passed when the job runs, so that is not checked.
_FUTURE = {"FutureDatetime": datetime, "FutureDate": date}


class _StandIn(type):
    rebuild: Callable[[object], object]

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks what a hook returns against the annotation


class Decoders:
    """Makes the decoders of one task."""

    def __init__(self) -> None:
        self._members: dict[Any, Decode] = {}
        self._records: dict[Any, _StandIn] = {}
        self._aliases: dict[Any, _StandIn] = {}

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
        except (TypeError, NameError, RecursionError):
            if (adapted := self._replacement(annotation)) is None:
                raise
            return adapted
        is_enough = not any(map(_is_foreign, _named_in(annotation)))
        return annotation if is_enough else self._replacement(annotation)

    def _replacement(self, annotation: Any) -> Any:
        if hints.is_alias(annotation):
            return self._aliases.get(annotation) or self._alias(annotation)
        first, *others = alternatives = hints.members(annotation)
        if others or first is not annotation:
            return self._union(alternatives)
        cls, arguments = hints.class_of(first), get_args(first)
        if cls is Literal:
            return _one_of(arguments)
        if isinstance(first, type) and issubclass(first, Enum):
            return _one_of(list(first))
        if _keywords(cls):
            return self._records.get(first) or self._record(first)
        if _is_foreign(first):
            return self._foreign(cls, arguments)
        return (
            cls[tuple(x if x is ... else self.adapted(x) for x in arguments)] if arguments else None
        )

    def _alias(self, alias: Any) -> Any:
        if _is_any_json(alias):
            return Any  # which is far quicker than trying each alternative at each level
        self._aliases[alias] = _stand_in(lambda value: decode(_encode(value)))
        decode = self.decoder(self._union(hints.members(alias)))
        return self._aliases[alias]

    def _foreign(self, cls: Any, arguments: tuple[Any, ...]) -> Any:
        if cls is PathLike:
            return Path
        if cls is Iterable:  # text and dicts are iterables too
            return self._union([GenericAlias(list, arguments or Any), Any])
        if cls not in _BUILT_FROM:
            return _FUTURE.get(cls.__name__) or _stand_in(
                lambda value: models.load_value(cls, _encode(value))
            )
        arguments += (Any,) if cls is Counter else ()
        plain = _BUILT_FROM[cls]
        decode = self.decoder(GenericAlias(plain, arguments) if set(arguments) - {Any} else plain)
        return _stand_in(lambda value: cls(decode(_encode(value))))

    def _union(self, alternatives: list[Any]) -> Any:
        if len(alternatives) == 1:
            return self.adapted(alternatives[0])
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


def _named_in(annotation: Any) -> list[Any]:
    """The types in an annotation at any depth, and in the fields of its records."""
    found, pending = [], [annotation]
    while pending:
        for each in hints.members(pending.pop()):
            if each not in found:
                found.append(each)
                pending += () if get_origin(each) is Literal else get_args(each)
                if names := _keywords(hints.class_of(each)):
                    with suppress(NameError):
                        pending += (hints.fields_of(each).get(name, Any) for name in names)
    return found


def _is_foreign(hint: Any) -> bool:
    """Whether msgspec takes this annotation, but cannot rebuild its values."""
    cls = hints.class_of(hint)
    if cls in (*_BUILT_FROM, Iterable, PathLike):
        return True
    return models.is_value_type(cls) and not _keywords(cls)


def _is_any_json(alias: Any) -> bool:
    named = _named_in(alias)
    keys = {get_args(each)[0] for each in named if get_origin(each) is dict}
    return keys <= {str} and {dict, list, str, bool} <= set(map(hints.class_of, named)) <= _JSON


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
