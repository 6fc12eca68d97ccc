"""Values that a cast would cut to fit.

PostgreSQL refuses to assign text that is too long, but a cast cuts it silently. SQLAlchemy casts
the parameters of arrays, domains and bit strings, so those are measured before they are sent.
"""

from typing import Any

from sqlalchemy import ARRAY, Enum, String
from sqlalchemy.dialects.postgresql import BIT, DOMAIN
from sqlalchemy.types import TypeEngine


def exceeded_length(type_: TypeEngine[Any], value: Any, *, is_cast: bool = False) -> int | None:
    """The length to which a cast would cut `value` or one of its items, if there is one."""
    if isinstance(type_, DOMAIN):
        return exceeded_length(type_.data_type, value, is_cast=True)
    if isinstance(value, list | tuple):
        if not (isinstance(type_, ARRAY) or is_cast):
            return None
        item_type = type_.item_type if isinstance(type_, ARRAY) else type_
        lengths = (exceeded_length(item_type, each, is_cast=True) for each in value)
        return next(filter(None, lengths), None)
    is_text = is_cast and isinstance(type_, String) and not isinstance(type_, Enum)
    length = getattr(type_, "length", None) if is_text or isinstance(type_, BIT) else None
    return length if length and isinstance(value, str) and len(value) > length else None
