"""The unique key of a call. Waiting jobs hold such keys, so a call's key must never change."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from sqla_queue.codec import jsonb, parts
from sqla_queue.codec.notes import NOTES, Note

_encode = msgspec.json.Encoder(enc_hook=jsonb.argument_encoder.enc_hook, order="sorted").encode


def digest(arguments: Mapping[str, object], notes: Mapping[str, Note]) -> str:
    if members := chosen_members({"parts": notes}):
        members |= {"displaced": arguments[NOTES]} if NOTES in arguments else {}
        arguments = {**arguments, NOTES: members}
    try:
        canonical = _encode(arguments)
    except TypeError:  # msgspec sorts only keys that are text, and sets whose members compare
        canonical = _encode(parts.canonical(arguments))
    return hashlib.sha256(canonical).hexdigest()


def chosen_members(note: Note) -> dict[str, Any]:
    """The part of a note that tells two classes with the same JSON apart."""
    inner = {k: found for k, v in note.get("parts", {}).items() if (found := chosen_members(v))}
    chosen = {"member": note.get("member"), "parts": inner}
    return {key: value for key, value in chosen.items() if value}
