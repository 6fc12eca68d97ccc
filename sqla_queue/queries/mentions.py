"""Searching jobs for a word, such as a customer's id or mail address.

An index on arguments would slow every enqueue and every finish. So this is a condition on the rows
that a search reads anyway, and `listing.py` bounds how many those are.
"""

import json
import re
import unicodedata
from typing import Any

from sqlalchemy import ColumnElement, Text, case, cast, false, func, literal
from sqlalchemy.dialects.postgresql import JSONB, JSONPATH, array
from sqlalchemy.types import JSON, TypeDecorator, TypeEngine

from sqla_queue import passwords
from sqla_queue.db.expressions import Condition, constant
from sqla_queue.errors import ArgumentError

_LONGEST = 500
# In JSON, a word may also follow an escaped line break or tab.
_START, _END = r"(?:^|[^[:alnum:]]|\\[nrt])", "(?:$|[^[:alnum:]])"
_PLAIN = re.compile(r"[\w .@+-]+", re.ASCII)
_SECRETS = (
    'strict $.** ? (@.type() == "object").keyvalue() '
    f'? (@.key like_regex "{passwords.SECRET_NAME}" flag "i").value'
)


def mentions(columns: list[ColumnElement[Any]], typed: str) -> Condition:
    """Whether the columns hold `typed` as whole words, in any letter case."""
    word = _as_regex(typed.strip())
    # An array, because a function takes at most 100 arguments.
    text = func.array_to_string(
        array([cast(each, Text) for each in columns]), constant(" "), type_=Text
    )
    documents = [cast(each, JSONB) for each in columns if _is_json(each.type)]
    # Secrets are masked wherever a job is shown, and a search must not confirm a guess at one.
    secrets = func.jsonb_path_query_array(
        func.jsonb_build_array(*documents), cast(constant(_SECRETS), JSONPATH)
    )
    is_shown = _times(word, text) > _times(word, cast(secrets, Text))
    # Most rows lack even the plainest part of the word, which is three times as quick to look for.
    plain = max(_PLAIN.findall(unicodedata.normalize("NFC", typed.strip())), key=len, default="")
    lacks_it = func.strpos(func.lower(text.collate("C")), plain.lower()) == constant(0)
    return case((lacks_it, false()), (text.regexp_match(word), is_shown), else_=false())


def _is_json(type_: TypeEngine[Any]) -> bool:
    return isinstance(type_.impl_instance if isinstance(type_, TypeDecorator) else type_, JSON)


def _times(word: str, text: ColumnElement[str]) -> ColumnElement[int]:
    return func.cardinality(func.regexp_split_to_array(text, literal(word, Text)))


def _as_regex(text: str) -> str:
    if not 0 < len(text) <= _LONGEST:
        raise ArgumentError(f"A search for an argument takes 1 to {_LONGEST} characters")
    forms = {unicodedata.normalize(form, text) for form in ("NFC", "NFD")}
    forms |= {json.dumps(form, ensure_ascii=False)[1:-1] for form in forms}
    either = "|".join("".join(map(_in_any_case, form)) for form in sorted(forms))
    return f"{_START * text[0].isalnum()}(?:{either}){_END * text[-1].isalnum()}"


def _in_any_case(character: str) -> str:
    """The cases are spelled out, because a database in the C locale knows only those of ASCII."""
    cases = {character, character.lower(), character.upper(), character.upper().lower()}
    return f"(?:{'|'.join(map(re.escape, sorted(cases)))})"
