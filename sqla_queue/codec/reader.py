"""Rebuilding a handler's arguments from a payload and its notes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter
from itertools import compress
from operator import attrgetter
from typing import Any, Unpack

import msgspec

from sqla_queue.codec import alike, exact, hints, jsonb, notes
from sqla_queue.codec.decoders import Decoders
from sqla_queue.codec.notes import NOTES, Note
from sqla_queue.codec.references import Reference

_plain = msgspec.json.Decoder(dict[str, Any]).decode


def without_notes(payload: bytes) -> bytes:
    """A payload for a reader that knows nothing of notes."""
    return notes.detach(payload)[0]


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
        arguments, noted = self.read_without_notes(payload)
        is_typed = self._rest_hint is not hints.UNANNOTATED
        for name in arguments.keys() - self._hints.keys() if is_typed else ():
            # Older jobs were not held to the annotation of `**keywords`, and must still run.
            with suppress(msgspec.ValidationError):
                arguments[name] = self._decode_rest(jsonb.encoder.encode(arguments[name]))
        try:
            for name in noted.keys() & arguments.keys():
                arguments[name] = self._restore(name, arguments[name], noted[name])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise msgspec.ValidationError(f"`{NOTES}` cannot be applied: {error}") from None
        return arguments

    def read_without_notes(self, payload: str | bytes) -> tuple[dict[str, Any], Note]:
        """The arguments, with those for `**keywords` as plain JSON, and the notes to apply."""
        payload, noted = notes.detach(payload.encode() if isinstance(payload, str) else payload)
        named = msgspec.structs.asdict(self.decode(payload))
        return _plain(payload) | named if self._takes_any_keyword else named, noted

    def rebuild(self, name: str, text: Any) -> object:
        """One argument from its JSON."""
        return self._by_name.get(name, self._decode_rest)(text)

    def note_for(self, name: str, value: object, text: msgspec.Raw) -> Note:
        """The note with which `value` arrives from this JSON. Raises `exact.Changed` if none."""
        rebuilt = self.rebuild(name, text)
        if (note := alike.shared_note([value], [rebuilt])) is not None:
            return note
        hint, decoder_for = self._hints.get(name, self._rest_hint), self._decoders.for_member
        note = exact.note_for(value, rebuilt, hint, decoder_for)
        # The note is tried out, so that one which falls short fails here and not in a worker.
        restored = note and self._restore(name, rebuilt, note)
        if note and not exact.is_mended(value, restored, hint, decoder_for):
            fix = "name the exact types in the annotation, or pass plain values"
            raise exact.Changed(value, f"cannot be rebuilt with the same types: {fix}")
        return note

    def shared_notes(
        self, many: Sequence[Mapping[str, object]], lines: bytes
    ) -> dict[str, Note] | None:
        """The notes with which all these calls arrive from their lines of JSON, if they share any.

        Raises as `note_for`.
        """
        if self._takes_any_keyword:
            return None
        rebuilt, shared = self._decode_lines(lines), {}
        for name, hint in self._hints.items():
            given = [call[name] for call in many if name in call]
            arrived = list(map(attrgetter(name), rebuilt))
            if len(given) < len(many):
                arrived = list(compress(arrived, [name in call for call in many]))
            note = alike.shared_note(given, arrived)
            if note is None:
                if exact.note_for(given, arrived, list[hint], self._decoders.for_member):  # type: ignore[valid-type]
                    return None
            elif note:
                if len(given) < len(many):  # the note would be applied to the default
                    return None
                shared[name] = note
        return shared

    def _restore(self, name: str, value: object, note: Note) -> object:
        hint = self._hints.get(name, self._rest_hint)
        return exact.restore(value, note, hint, self._decoders.for_member)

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
