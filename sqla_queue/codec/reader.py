"""Rebuilding a handler's arguments from a payload and its notes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter
from itertools import compress
from operator import attrgetter
from typing import Any, Unpack

import msgspec

from sqla_queue.codec import exact, hints, jsonb
from sqla_queue.codec.decoders import Decoders
from sqla_queue.codec.references import Reference

fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""A payload's arguments, each still as JSON."""

_plain = msgspec.json.Decoder(dict[str, Any]).decode


def without_notes(payload: bytes) -> bytes:
    """A payload for a reader that knows nothing of notes."""
    if f'"{exact.NOTES}"'.encode() not in payload or not payload.startswith(b"{"):
        return payload
    return jsonb.encoder.encode({k: v for k, v in fields(payload).items() if k != exact.NOTES})


class Reader:
    """Raises `TypeError` or `NameError` when it is made, if an annotation cannot be rebuilt."""

    def __init__(self, parameters: Sequence[Parameter], rows: Mapping[str, Reference]) -> None:
        self._decoders = decoders = Decoders()
        named = [each for each in parameters if each.kind is not Parameter.VAR_KEYWORD]
        self._takes_any_keyword = len(named) < len(parameters)
        self._hints = {each.name: each.annotation for each in named}
        self._hints |= {name: reference.stored_type for name, reference in rows.items()}
        self._by_name = {name: decoders.decoder(_or_any(x)) for name, x in self._hints.items()}
        rest = parameters[-1].annotation if self._takes_any_keyword else Any
        is_open = hints.is_any(rest) or hints.class_of(rest) is Unpack
        self._rest_hint = hints.UNANNOTATED if is_open else rest
        self._decode_rest = decoders.decoder(_or_any(self._rest_hint))
        whole = decoders.json_decoder(self._struct(named, is_partial=self._takes_any_keyword))
        self._decode_lines = whole.decode_lines
        self.decode = whole.decode
        """Gives a struct of the named arguments, for a payload without notes."""
        keys = [each for each in named if each.name in rows]
        self.decode_keys = decoders.decoder(self._struct(keys, is_partial=True))

    def read(self, payload: str | bytes) -> dict[str, Any]:
        arguments, notes = self.read_without_notes(payload)
        is_typed = self._rest_hint is not hints.UNANNOTATED
        for name in arguments.keys() - self._hints.keys() if is_typed else ():
            # Older jobs were not held to the annotation of `**keywords`, and must still run.
            with suppress(msgspec.ValidationError):
                arguments[name] = self._decode_rest(jsonb.encoder.encode(arguments[name]))
        try:
            for name in notes.keys() & arguments.keys():
                arguments[name] = self._restore(name, arguments[name], notes[name])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise msgspec.ValidationError(f"`{exact.NOTES}` cannot be applied: {error}") from None
        return arguments

    def read_without_notes(self, payload: str | bytes) -> tuple[dict[str, Any], exact.Note]:
        """The arguments, with those for `**keywords` as plain JSON, and the notes to apply."""
        plain, notes = _plain(payload), {}
        if exact.NOTES in plain:
            notes = msgspec.convert(plain.pop(exact.NOTES), dict[str, Any])
            payload = without_notes(payload.encode() if isinstance(payload, str) else payload)
        return plain | msgspec.structs.asdict(self.decode(payload)), notes

    def rebuild(self, name: str, text: Any) -> object:
        """One argument from its JSON."""
        return self._by_name.get(name, self._decode_rest)(text)

    def note_for(self, name: str, value: object, text: msgspec.Raw) -> exact.Note:
        """The note with which `value` arrives from this JSON. Raises `exact.Changed` if none."""
        hint, alternatives = self._hints.get(name, self._rest_hint), self._decoders.alternatives
        rebuilt = self.rebuild(name, text)
        note = exact.note_for(value, rebuilt, hint, alternatives)
        # The note is tried out, so that one which falls short fails here and not in a worker.
        if note and exact.note_for(value, self._restore(name, rebuilt, note), hint, alternatives):
            fix = "name the exact types in the annotation, or pass plain values"
            raise exact.Changed(value, f"cannot be rebuilt with the same types: {fix}")
        return note

    def need_no_notes(self, many: Sequence[Mapping[str, object]], lines: bytes) -> bool:
        """Whether all these calls arrive from their lines of JSON alone. Raises as `note_for`."""
        if self._takes_any_keyword:
            return False
        rebuilt = self._decode_lines(lines)
        for name, hint in self._hints.items():
            given = [call[name] for call in many if name in call]
            arrived = list(map(attrgetter(name), rebuilt))
            if len(given) < len(many):
                arrived = list(compress(arrived, [name in call for call in many]))
            if exact.note_for(given, arrived, list[hint], self._decoders.alternatives):  # type: ignore[valid-type]
                return False
        return True

    def _restore(self, name: str, value: object, note: exact.Note) -> object:
        hint = self._hints.get(name, self._rest_hint)
        return exact.restore(value, note, hint, self._decoders.alternatives)

    def _struct(self, parameters: Sequence[Parameter], *, is_partial: bool) -> type[msgspec.Struct]:
        declared: list[Any] = []
        for each in parameters:
            field: tuple[Any, ...] = (
                each.name,
                self._decoders.adapted(_or_any(self._hints[each.name])),
            )
            if each.default is not Parameter.empty:
                field += (msgspec.field(default_factory=partial(_identity, each.default)),)
            declared.append(field)
        return msgspec.defstruct(
            "Arguments", declared, kw_only=True, forbid_unknown_fields=not is_partial
        )


def _or_any(annotation: Any) -> Any:
    return Any if annotation is hints.UNANNOTATED else annotation


def _identity(value: object) -> object:
    return value
