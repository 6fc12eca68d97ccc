"""Notes: what JSON alone would lose of the arguments, and where a payload keeps that.

A note is an object with any of these keys:

    zone, fold   a time's zone by name, and that it is the second of a repeated hour
    member       which alternative of a union the value is
    collection   that a JSON array was a tuple, a set, a frozenset or a deque
    maxlen       the most items that a deque holds
    order        the keys of an `OrderedDict`, which JSONB would sort
    unset        the fields of a pydantic model that were left to their defaults
    parts        notes for the values inside, by the names that `parts.parts()` gives them
    every        one note for all the items of a list
    displaced    the value of a keyword argument that has the name under which the notes are kept
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from sqla_queue.codec import jsonb
from sqla_queue.errors import Abort

NOTES = "$exact"
"""The payload's key for the notes, by argument. Only `**keywords` can take this name."""

LEFT_OUT = "$large_arguments"
"""Marks a stored payload whose large arguments are elsewhere. See `jobs/large_arguments.py`."""

Note = dict[str, Any]

fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""A payload's arguments, each still as JSON."""

_KEYS = {
    "zone",
    "fold",
    "member",
    "collection",
    "maxlen",
    "order",
    "unset",
    "parts",
    "every",
    "displaced",
}
_decode = msgspec.json.Decoder(dict[str, dict[str, msgspec.Raw]]).decode


def lacks_some(payload: str | bytes) -> bool:
    """Whether large arguments have been left out of this payload."""
    is_named = LEFT_OUT in payload if isinstance(payload, str) else LEFT_OUT.encode() in payload
    try:
        return is_named and LEFT_OUT in fields(payload)
    except (msgspec.DecodeError, RecursionError):  # plain SQL may have stored anything
        return False


def check_whole(payload: str | bytes, task: str) -> None:
    if lacks_some(payload):
        raise Abort(
            f"The large arguments of this job of task {task!r} are missing, most likely because "
            "its row was copied without them. Enqueue it again"
        )


def attach(arguments: Mapping[str, msgspec.Raw], notes: Mapping[str, Note]) -> bytes:
    if NOTES in arguments:
        notes = {**notes, NOTES: {**notes.get(NOTES, {}), "displaced": arguments[NOTES]}}
    return jsonb.encoder.encode({**arguments, NOTES: notes})


def attach_to_lines(lines: bytes, notes: Mapping[str, Note]) -> bytes:
    """Give the same notes to each of these payloads, none of which is empty."""
    return lines.replace(b"}\n", b"," + attach({}, notes)[1:] + b"\n")


def detach(payload: bytes) -> tuple[bytes, dict[str, Note]]:
    """The arguments and their notes.

    Plain SQL or an older version may have stored an argument of that name as it is. So whatever
    doesn't have the shape of notes is an argument.
    """
    if f'"{NOTES}"'.encode() not in payload:
        return payload, {}
    try:
        arguments = fields(payload)
        notes = _decode(arguments.pop(NOTES, b"{}"))
    except msgspec.ValidationError:
        return payload, {}
    if not notes or not all(note and note.keys() <= _KEYS for note in notes.values()):
        return payload, {}
    if "displaced" in notes.get(NOTES, ()):
        arguments[NOTES] = notes[NOTES].pop("displaced")
    return jsonb.encoder.encode(arguments), msgspec.json.decode(jsonb.encoder.encode(notes))
