"""Making sure that an argument arrives as it was given.

At the call, each value is compared with what a worker would rebuild from its JSON. What JSON alone
loses goes into a note, which is stored beside the arguments and which the worker applies. A
difference that no note can mend is refused.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from sqla_queue.codec import alike, hints, jsonb, models, parts, zones
from sqla_queue.codec.decoders import Decode, name_of
from sqla_queue.codec.notes import Note

DecoderFor = Callable[[Any], Decode]

_BINARY = (bytes, bytearray, memoryview)
_CONVERTED_UNDER_ANY = (date, time, timedelta, UUID, Decimal, PurePath, Enum)
_COLLECTIONS = {each.__name__: each for each in parts.COLLECTIONS}


class Changed(Exception):
    """A value would arrive as something else. `path` leads from the argument to that value."""

    def __init__(self, given: object, outcome: str, verb: str = "is") -> None:
        self.kind, self.outcome, self.verb = type(given).__name__, outcome, verb
        self.path: list[str] = []

    def __str__(self) -> str:
        if not self.path:
            return f"{self.verb} {self.kind}, which {self.outcome}"
        return f"holds {self.kind} at {'.'.join(self.path)!r:.200}, which {self.outcome}"


def note_for(
    given: Any, rebuilt: Any, hint: Any, decoder_for: DecoderFor, *, in_model: bool = False
) -> Note:
    """The note that turns `rebuilt` into `given`, empty if none is needed. Raises `Changed`."""
    kind = type(given)
    if kind is type(rebuilt):
        if kind in alike.SIMPLE and given == rebuilt:
            return {}
        if (shared := alike.shared_note([given], [rebuilt])) is not None:
            return shared
    elif len(hints.members(hint)) > 1:
        name = name_of(hints.member_for(hint, given))
        # Inside a pydantic model, the alternative may be of a type that only pydantic knows.
        with suppress(msgspec.ValidationError, TypeError):
            if type(other := _as_member(rebuilt, name, hint, decoder_for)) is not type(rebuilt):
                inner = note_for(given, other, hint, decoder_for, in_model=in_model)
                return {"member": name} | inner
    if isinstance(given, datetime | time) and isinstance(rebuilt, datetime | time):
        return _note_for_time(given, rebuilt)
    if (sent := parts.parts(given)) is None:
        # A pydantic model is held to more than a bare value is: it must arrive equal.
        if in_model or not (isinstance(given, _CONVERTED_UNDER_ANY) and hints.is_any(hint)):
            _check_scalar(given, rebuilt, hint)
        return {}
    note: Note = {}
    if isinstance(given, parts.COLLECTIONS):
        note = _note_for_collection(given, rebuilt, hint)
        if isinstance(given, deque) and given.maxlen != getattr(rebuilt, "maxlen", None):
            note |= {"maxlen": given.maxlen} if note or isinstance(rebuilt, deque) else {}
        if isinstance(given, set | frozenset) and isinstance(rebuilt, list):
            sent = parts.parts(list(given)) or {}
    elif not isinstance(given, dict):
        note = _note_for_record(given, rebuilt, hint)
    elif (
        isinstance(rebuilt, dict if isinstance(given, OrderedDict) else OrderedDict)
        and len(given) > 1
    ):
        note = {"order": list(map(parts.name_of_key, given))}
    in_model = in_model or models.is_model(given)
    if inner := _notes_for_parts(given, sent, rebuilt, hint, decoder_for, in_model):
        note["parts"] = inner
    return note


def restore(value: Any, note: Note, hint: Any, decoder_for: DecoderFor) -> Any:
    """Apply a note as far as it suits `hint`, since a subscriber has an annotation of its own."""
    if "member" in note:
        value = _as_member(value, note["member"], hint, decoder_for)
    if isinstance(value, datetime | time):
        return zones.restore(value, note)
    if "every" in note and isinstance(value, parts.COLLECTIONS):
        note = note | {"parts": dict.fromkeys(parts.parts(value) or (), note["every"])}
    if "order" in note and isinstance(value, dict):
        places = {name: place for place, name in enumerate(note["order"])}
        for key in sorted(value, key=lambda key: places.get(parts.name_of_key(key), len(places))):
            value[key] = value.pop(key)
    if "parts" in note and (inner := parts.parts(value)):
        named, others = hints.inside(hint, value)
        changed = {
            name: restore(inner[name], note["parts"][name], named.get(name, others), decoder_for)
            for name in inner.keys() & note["parts"].keys()
        }
        value = parts.replaced(value, changed)
    if "unset" in note and models.is_model(value):
        value.model_fields_set.difference_update(note["unset"])
    if "collection" in note and isinstance(value, parts.COLLECTIONS):
        value = value if _is_asked_for(value, hint) else _COLLECTIONS[note["collection"]](value)
    if "maxlen" in note and isinstance(value, deque):
        return deque(value, note["maxlen"])
    return value


def is_mended(given: Any, restored: Any, hint: Any, decoder_for: DecoderFor) -> bool:
    """Whether applying a note has left no difference, other than an order that JSONB may change."""

    def is_only_order(note: Note) -> bool:
        inner = note.get("parts", {}).values()
        return note.keys() <= {"order", "parts"} and all(map(is_only_order, inner))

    return is_only_order(note_for(given, restored, hint, decoder_for))


def _as_member(value: Any, name: str, hint: Any, decoder_for: DecoderFor) -> Any:
    """`value` read again as the alternative of that name, if `hint` has one."""
    for member in reversed(hints.members(hint)):
        if name_of(member) == name:
            return decoder_for(member)(jsonb.argument_encoder.encode(value))
    return value


def _is_asked_for(collection: object, hint: Any) -> bool:
    """Whether the annotation names this very class, as `list[int]` does and `Sequence` doesn't."""
    return hints.class_of(hints.member_for(hint, collection)) is type(collection)


def _notes_for_parts(
    given: Any,
    sent: dict[str, Any],
    rebuilt: Any,
    hint: Any,
    decoder_for: DecoderFor,
    in_model: bool,
) -> Note:
    if (arrived := parts.parts(rebuilt)) is None:
        raise _becomes(given, rebuilt, hint)
    is_record = not isinstance(rebuilt, (dict, *parts.COLLECTIONS))
    named, others = hints.inside(hint, rebuilt)
    if isinstance(given, dict) and is_record:
        sent = _given_fields(sent, rebuilt)
    elif isinstance(given, dict) and not isinstance(rebuilt, dict):
        raise _becomes(given, rebuilt, hint)
    notes = {}
    for name, part in sent.items():
        try:
            if name not in arrived:
                # Keys are judged below. Equal members may differ in name, as 1 and 1.0 do.
                if name.startswith(parts.KEY) or given == rebuilt:
                    continue
                raise Changed(part, "would be lost: leave it out, or declare it in the annotation")
            own = named.get(name, others)
            if note := note_for(part, arrived[name], own, decoder_for, in_model=in_model):
                notes[name] = note
        except Changed as change:
            if is_record and isinstance(given, dict) and models.is_model(rebuilt):
                continue  # the dict is the model's input, which its validators may convert
            change.path.insert(0, name)
            raise
    if isinstance(given, dict) and not is_record:
        _check_keys(given, rebuilt, hint)
    return notes


def _given_fields(sent: dict[str, Any], record: Any) -> dict[str, Any]:
    """A dict that stands for a model may spell its fields as the model's JSON does."""
    if isinstance(record, msgspec.Struct):
        names = dict(zip(record.__struct_encode_fields__, record.__struct_fields__, strict=True))
        sent = {k: v for k, v in sent.items() if k != record.__struct_config__.tag_field}
    else:
        declared = getattr(type(record), "model_fields", {})
        names = {field.alias: name for name, field in declared.items()}
    return {names.get(name, name): part for name, part in sent.items()}


def _check_keys(given: dict[Any, Any], rebuilt: dict[Any, Any], hint: Any) -> None:
    # A time in a repeated hour equals none in another zone, until its note has been applied.
    has_times = any(isinstance(key, datetime) for key in rebuilt)
    for key in given:
        if key not in rebuilt and not (has_times and isinstance(key, datetime)):
            kind = type(key).__name__
            verb = "annotate the parameter" if hint is hints.UNANNOTATED else "annotate it"
            fix = f"convert the keys, or {verb} as dict[{kind}, ...]"
            raise Changed(given, f"holds {kind} as a key, and it would not arrive so: {fix}")


def _note_for_collection(given: Any, rebuilt: Any, hint: Any) -> Note:
    if not isinstance(rebuilt, parts.COLLECTIONS) or len(given) != len(rebuilt):
        raise _becomes(given, rebuilt, hint)
    kind = next(each for each in parts.COLLECTIONS if isinstance(given, each))
    if isinstance(rebuilt, kind):
        return {}
    is_set = kind in (set, frozenset)
    if _is_asked_for(rebuilt, hint):
        # A list will do for a tuple, but not for a set, which has no order and no repeats.
        if is_set == isinstance(rebuilt, set | frozenset):
            return {}
    elif not (is_set and hint is hints.UNANNOTATED):
        return {"collection": kind.__name__}
    raise _becomes(given, rebuilt, hint)


def _note_for_record(given: Any, rebuilt: Any, hint: Any) -> Note:
    generic = getattr(rebuilt, "__pydantic_generic_metadata__", {}).get("origin")
    if type(given) not in (type(rebuilt), generic):
        raise _becomes(given, rebuilt, hint)
    if not models.is_model(given):
        if lost := parts.lost_attribute(given, rebuilt):
            raise Changed(given, f"would lose its attribute {lost}: make that a field")
        return {}
    for name, value in (given.__pydantic_private__ or {}).items():
        is_data = any("__eq__" in vars(each) for each in type(value).__mro__[:-1])  # not a lock
        if is_data and value != (rebuilt.__pydantic_private__ or {}).get(name):
            raise Changed(given, f"would lose its private attribute {name}: make that a field")
    unset = rebuilt.model_fields_set - given.model_fields_set
    return {"unset": sorted(unset)} if unset else {}


def _note_for_time(given: datetime | time, rebuilt: datetime | time) -> Note:
    fix = "use a ZoneInfo, or convert it with astimezone(UTC)"
    if zones.is_nameless(given.tzinfo):
        raise Changed(given, f"would lose its time zone, as that has no name: {fix}")
    note = zones.note_for(given)
    try:
        restored = zones.restore(rebuilt, note)
    except (KeyError, ValueError):
        raise Changed(given, f"has a time zone that cannot be found by name: {fix}") from None
    if restored.isoformat() != given.isoformat():
        raise Changed(given, f"would arrive as another time or with another offset: {fix}")
    return {} if note.items() <= zones.note_for(rebuilt).items() else note


def _check_scalar(given: Any, rebuilt: Any, hint: Any) -> None:
    if isinstance(given, msgspec.Raw) or isinstance(rebuilt, msgspec.Raw):
        return
    if isinstance(given, Decimal) and isinstance(rebuilt, Decimal) and str(given) == str(rebuilt):
        return  # NaN equals nothing
    # An equal value of the annotated type will do, such as 5.0 for 5, or 200 for HTTPStatus.OK.
    if given != rebuilt:
        raise _becomes(given, rebuilt, hint)


def _becomes(given: object, rebuilt: object, hint: Any) -> Changed:
    was, now = type(given).__name__, type(rebuilt).__name__
    if hint is hints.UNANNOTATED:
        outcome = "is not plain JSON, so the handler would get something else"
        return Changed(given, f"{outcome}; annotate the parameter")
    if isinstance(given, _BINARY) or isinstance(rebuilt, _BINARY):
        arrival = "be read as base64" if isinstance(given, str) else "arrive as base64 text"
        fix = "encode or decode it first, or change the annotation"
        verb = "holds" if hints.is_any(hint) else "is"
        return Changed(given, f"under its annotation would {arrival}: {fix}", verb)
    if type(given) is type(rebuilt):
        causes = "as secret and excluded fields do, and those that are recomputed when it is built"
        return Changed(given, f"changes on its way through JSON, {causes}; pass plain values")
    return Changed(
        given, f"would arrive as {now}: convert it to that first, or name {was} in the annotation"
    )
