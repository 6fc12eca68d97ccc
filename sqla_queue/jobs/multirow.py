"""Inserting many jobs with one INSERT ... SELECT, as `enqueue_many()` and topics both do."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from sqlalchemy import (
    BindParameter,
    Column,
    ColumnElement,
    Dialect,
    Enum,
    String,
    Text,
    TypeDecorator,
    bindparam,
    cast,
)
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.types import TypeEngine

MOST_ROWS = 5_000
MOST_BYTES = 512 * 1024
"""Client and server both get fresh memory from the system for each copy of a larger parameter."""

_POSTGRESQL = PGDialect()  # type: ignore[no-untyped-call]

T = TypeVar("T")


def chunks(items: Iterable[T], measure: Callable[[T], tuple[int, int]]) -> Iterator[list[T]]:
    """Split `items` into lists that are each small enough for one statement.

    `measure` gives an item's rows and bytes. A list ends with the item that reaches either limit.
    """
    chunk: list[T] = []
    rows = size = 0
    for item in items:
        chunk.append(item)
        item_rows, item_size = measure(item)
        rows, size = rows + item_rows, size + item_size
        if rows >= MOST_ROWS or size >= MOST_BYTES:
            yield chunk
            chunk, rows, size = [], 0, 0
    if chunk:
        yield chunk


def shared_value(column: Column[Any]) -> ColumnElement[Any]:
    """The parameter for a column that has the same value in all the new rows.

    A cast to VARCHAR(n) silently cuts text that is too long, whereas an assignment refuses it.
    Text is therefore cast to TEXT, and the INSERT checks its length.
    """
    if not _is_stored_as_text(column.type):
        return cast(shared_parameter(column.key, column.type), column.type)
    value = shared_parameter(column.key, _TextOfAnyLength(column.type))
    wrapped = column.type.dialect_impl(_POSTGRESQL).bind_expression(value)
    return cast(value if wrapped is None else wrapped, Text)


def shared_parameter(key: str, type_: TypeEngine[Any]) -> BindParameter[Any]:
    return bindparam(f"shared_{key}", type_=type_)


def shared_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values by column key, renamed for the parameters that `shared_value()` makes."""
    return {f"shared_{key}": value for key, value in values.items()}


def _is_stored_as_text(type_: TypeEngine[Any]) -> bool:
    """Goes by the type on PostgreSQL, where a decorator over CHAR(32), say, may become UUID."""
    stored = type_.dialect_impl(_POSTGRESQL)
    while isinstance(stored, TypeDecorator):
        stored = stored.impl_instance
    return isinstance(stored, String) and not isinstance(stored, Enum)


class _TextOfAnyLength(TypeDecorator[Any]):
    """Converts a value as the column's own type does, but sends it without that type's length."""

    impl = Text
    cache_ok = True

    def __init__(self, original: TypeEngine[Any]) -> None:
        super().__init__()
        self.original = original

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any] | None:
        return self.original.dialect_impl(dialect).bind_processor(dialect)
