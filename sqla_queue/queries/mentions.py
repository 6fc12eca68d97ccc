"""Searching jobs for a word, such as a customer's id or mail address.

An index on arguments would slow every enqueue and every finish. So this is a condition on the rows
that a search reads anyway, and `listing.py` bounds how many those are.
"""

import json
import re
import unicodedata
from typing import Any

from sqlalchemy import Boolean, ColumnElement, Text, case, cast, false, func, literal, or_, true
from sqlalchemy.dialects.postgresql import JSONB, JSONPATH, array
from sqlalchemy.types import JSON, TypeDecorator, TypeEngine

from sqla_queue import passwords
from sqla_queue.db.expressions import Condition, constant
from sqla_queue.errors import ArgumentError
from sqla_queue.queries.masking import without_passwords

_LONGEST = 500
# In JSON, a word may also follow an escaped line break or tab.
_START, _END = r"(?:^|[^[:alnum:]]|\\[nrt])", "(?:$|[^[:alnum:]])"
_PLAIN = re.compile(r"[\w .@+-]+", re.ASCII)
_MEMBERS = '.** ? (@.type() == "object").keyvalue()'
_KEYS, _VALUES = f"{_MEMBERS}.key", '.** ? (@.type() != "object" && @.type() != "array")'
_SECRETS = f'${_MEMBERS} ? (@.key like_regex "{passwords.SECRET_NAME}" flag "i").value'


def mentions(columns: list[ColumnElement[Any]], typed: str) -> Condition:
    """Whether the columns hold `typed` as whole words, in any letter case."""
    if not 0 < len(typed := typed.strip()) <= _LONGEST:
        raise ArgumentError(f"A search for an argument takes 1 to {_LONGEST} characters")
    forms = {unicodedata.normalize(form, typed) for form in ("NFC", "NFD")}
    in_json = {json.dumps(form, ensure_ascii=False)[1:-1] for form in forms}
    # An array, because a function takes at most 100 arguments.
    text = func.array_to_string(
        array([cast(each, Text) for each in columns]), constant(" "), type_=Text
    )
    # Most rows lack even the plainest part of the word, which is three times as quick to look for.
    plain = max(_PLAIN.findall(unicodedata.normalize("NFC", typed)), key=len, default="")
    lacks_it = func.strpos(func.lower(text.collate("C")), plain.lower()) == constant(0)
    has_it = text.regexp_match(_as_regex(typed, forms | in_json))
    is_shown = _is_shown(_as_regex(typed, in_json), columns, text)
    return case((lacks_it, false()), (has_it, is_shown), else_=false())


def is_json(type_: TypeEngine[Any]) -> bool:
    return isinstance(type_.impl_instance if isinstance(type_, TypeDecorator) else type_, JSON)


def _is_shown(word: str, columns: list[ColumnElement[Any]], text: ColumnElement[str]) -> Condition:
    """Whether a row that holds the word does so outside its secrets, which the pages mask."""
    values = [
        cast(each, JSONB) if is_json(each.type) else func.to_jsonb(cast(each, Text))
        for each in columns
    ]
    row = func.to_jsonb(array(values))
    has_secrets = or_(
        func.jsonb_path_exists(row, _path(_SECRETS), type_=Boolean),
        text.regexp_match(constant(passwords.PASSWORD), flags="i"),
    )
    return case((has_secrets, _times(word, row, "$") > _times(word, row, _SECRETS)), else_=true())


def _times(word: str, row: ColumnElement[Any], path: str) -> ColumnElement[int]:
    """How often the word occurs in the keys and values below `path`.

    Each is put on a line of its own, or a guess that began in a key could end in its secret. The
    null at the end gives every one of them the same comma.
    """
    keys, values = (func.jsonb_path_query_array(row, _path(path + end)) for end in (_KEYS, _VALUES))
    lines = func.jsonb_pretty(keys.op("||")(values).op("||")(cast(constant("[null]"), JSONB)))
    pieces = func.regexp_split_to_array(without_passwords(lines), literal(word, Text))
    return func.cardinality(pieces)


def _path(path: str) -> ColumnElement[Any]:
    return cast(constant(f"strict {path}"), JSONPATH)


def _as_regex(typed: str, forms: set[str]) -> str:
    either = "|".join("".join(map(_in_any_case, form)) for form in sorted(forms))
    return f"{_START * typed[0].isalnum()}(?:{either}){_END * typed[-1].isalnum()}"


def _in_any_case(character: str) -> str:
    """The cases are spelled out, because a database in the C locale knows only those of ASCII."""
    cases = {character, character.lower(), character.upper(), character.upper().lower()}
    return f"(?:{'|'.join(map(re.escape, sorted(cases)))})"
