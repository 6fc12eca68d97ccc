"""Pydantic models as JSON and back, without importing pydantic."""

import inspect
from functools import lru_cache
from typing import Any


def is_model(value: object) -> bool:
    return hasattr(value, "model_dump_json")


def dump(model: Any) -> tuple[str, bool]:
    """A model's JSON, and whether the fields that are read back from it compare equal.

    Aliases are the usual spelling, but a model may write one alias and read another. Then its
    fields go by their names.
    """
    readable, refusal = [], None
    for by_alias in (True, False):
        dumped = model.model_dump_json(by_alias=by_alias, round_trip=True)
        try:
            rebuilt = load(type(model), dumped)
        except ValueError as error:
            refusal = refusal or error
            continue
        if dict(rebuilt) == dict(model):
            return dumped, True
        is_stable = rebuilt.model_dump_json(by_alias=by_alias, round_trip=True) == dumped
        readable.append((is_stable, by_alias, dumped))
    if refusal and not readable:
        raise refusal
    return max(readable)[-1], False


def load(cls: Any, text: str | bytes) -> Any:
    return cls.model_validate_json(text, **_by_either_name(cls))


@lru_cache(maxsize=1024)
def _by_either_name(cls: Any) -> dict[str, bool]:
    is_possible = "by_name" in inspect.signature(cls.model_validate_json).parameters  # from 2.11
    return {"by_alias": True, "by_name": True} if is_possible else {}
