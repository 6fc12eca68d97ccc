"""Pydantic models as JSON and back. Pydantic is optional, so they are known by their methods."""

import inspect
import json
from enum import Enum
from functools import lru_cache
from importlib import import_module
from pathlib import PurePath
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
    if cls.__base__ is object:
        raise ValueError("BaseModel has no fields, so name the model's own class")
    return cls.model_validate_json(text, **_by_either_name(cls))


def is_value_type(cls: Any) -> bool:
    """Whether only pydantic can read this class, which is no model: `HttpUrl`, say."""
    is_known = isinstance(cls, type) and hasattr(cls, "__get_pydantic_core_schema__")
    return is_known and not (is_model(cls) or issubclass(cls, str | int | float | PurePath | Enum))


def dump_value(value: Any) -> object:
    return _adapter(value.__class__).dump_python(value, mode="json")


def load_value(cls: Any, text: bytes) -> object:
    loaded = _adapter(cls).validate_json(text)
    # Text is checked, but arrives as it was given. `EmailStr` would change its letter case.
    return json.loads(text) if type(loaded) is str else loaded


def surprising_fields(model: Any) -> list[str]:
    """The fields that were set though they hold their default, or were not though they don't."""
    surprising = []
    for name, field in type(model).model_fields.items():
        value = vars(model).get(name)
        if field.default_factory:  # which may have effects, and mostly makes something empty
            is_default = not getattr(value, "model_fields_set", value)
        else:
            is_default = not field.is_required() and value == field.default
        if is_default == (name in model.model_fields_set):
            surprising.append(name)
    return sorted(surprising)


@lru_cache(maxsize=1024)
def _adapter(cls: Any) -> Any:
    return import_module("pydantic").TypeAdapter(cls)


@lru_cache(maxsize=1024)
def _by_either_name(cls: Any) -> dict[str, bool]:
    is_possible = "by_name" in inspect.signature(cls.model_validate_json).parameters  # from 2.11
    return {"by_alias": True, "by_name": True} if is_possible else {}
