"""Hiding secrets in SQL, so that a search cannot confirm a guess at what the pages mask."""

from sqlalchemy import ColumnElement, Text, case, false, func

from sqla_queue import passwords
from sqla_queue.db.expressions import Condition, constant


def without_passwords(text: ColumnElement[str]) -> ColumnElement[str]:
    """Each line is masked by itself."""
    replacement = map(constant, (passwords.PASSWORD, passwords.MASKED, "gin"))
    return func.regexp_replace(text, *replacement, type_=Text)


def shows(text: ColumnElement[str], typed: str) -> Condition:
    """Whether the masked text contains `typed`, in any letter case."""
    # Masking is slow, so it is done only to the rows that can match.
    may_match = text.icontains(max(typed.split("*"), key=len), autoescape=True)
    matches = without_passwords(text).icontains(typed, autoescape=True)
    return case((may_match, matches), else_=false())
