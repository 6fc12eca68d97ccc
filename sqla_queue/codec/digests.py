"""The unique key of a call. Waiting jobs hold such keys, so a call's key must never change."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from sqla_queue.codec import jsonb, models, parts
from sqla_queue.codec.alike import SIMPLE
from sqla_queue.codec.notes import NOTES, Note

_encode = msgspec.json.Encoder(enc_hook=jsonb.argument_encoder.enc_hook, order="sorted").encode


def digest(
    arguments: Mapping[str, object], notes: Mapping[str, Note], surprises: Mapping[str, object]
) -> str:
    if members := chosen_members({"parts": notes}) | ({"set": surprises} if surprises else {}):
        members |= {"displaced": arguments[NOTES]} if NOTES in arguments else {}
        arguments = {**arguments, NOTES: members}
    try:
        canonical = _encode(arguments)
    except TypeError:  # msgspec sorts only keys that are text, and sets whose members compare
        canonical = _encode(parts.canonical(arguments))
    return hashlib.sha256(canonical).hexdigest()


def may_hold_models(arguments: Mapping[str, object]) -> bool:
    try:
        msgspec.json.encode(arguments)
    except TypeError:
        return True
    return False


def surprises_in(value: object) -> dict[str, Any]:
    """What tells models with equal fields apart, such as `Patch(name=None)` and `Patch()`.

    A field is usually set just if it differs from its default. Only the exceptions count, so that
    usual calls keep the keys that waiting jobs have.
    """
    held = (parts.parts(value) or {}).items()
    inner = {k: found for k, v in held if type(v) not in SIMPLE and (found := surprises_in(v))}
    own = models.is_model(value) and models.surprising_fields(value)
    return {key: each for key, each in {"fields": own, "parts": inner}.items() if each}


def chosen_members(note: Note) -> dict[str, Any]:
    """The part of a note that tells two classes with the same JSON apart."""
    inner = {k: found for k, v in note.get("parts", {}).items() if (found := chosen_members(v))}
    chosen = {"member": note.get("member"), "parts": inner}
    return {key: value for key, value in chosen.items() if value}
