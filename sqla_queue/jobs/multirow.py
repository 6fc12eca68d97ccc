"""Inserting many jobs with one INSERT ... SELECT, as `enqueue_many()` and topics both do."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from sqlalchemy import Column, ColumnElement, Enum, String, Text, bindparam, cast

MOST_ROWS = 5_000
MOST_BYTES = 4 * 1024 * 1024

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
    is_text = isinstance(column.type, String) and not isinstance(column.type, Enum)
    type_ = Text() if is_text else column.type
    return cast(bindparam(f"shared_{column.key}", type_=type_), type_)


def shared_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values by column key, renamed for the parameters that `shared_value()` makes."""
    return {f"shared_{key}": value for key, value in values.items()}
