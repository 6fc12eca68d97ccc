"""Lists as array parameters, so that a statement's text doesn't change with their length."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Dialect,
    Double,
    Integer,
    Text,
    TypeDecorator,
    bindparam,
    cast,
    func,
)
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.sql.selectable import TableValuedAlias
from sqlalchemy.types import TypeEngine


class _ArrayText(TypeDecorator[Iterable[Any]]):
    """Writes an array's text itself, several times faster than the drivers adapt a list."""

    impl = Text
    cache_ok = True

    def __init__(self, join: Callable[[Iterable[Any]], str]) -> None:
        super().__init__()
        self.join = join

    def process_bind_param(self, value: Iterable[Any] | None, dialect: Dialect) -> str:
        return f"{{{self.join(value)}}}" if value else "{}"


def _integers(values: Iterable[int | None]) -> str:
    return msgspec.json.encode(list(values), enc_hook=int)[1:-1].decode()


def _scalars(values: Iterable[float | bool | None]) -> str:
    return ",".join(map(str, values)).replace("None", "NULL")


def _texts(values: Iterable[str | None]) -> str:
    return ",".join(map(_quote, values))


def _quote(text: str | None) -> str:
    return "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def array(name: str, item: TypeEngine[Any], values: Mapping[str, Any]) -> ColumnElement[Any]:
    value: dict[str, Any] = {"value": values[name]} if name in values else {}
    for kind, join in ((Integer, _integers), (Double | Boolean, _scalars), (Text, _texts)):
        if isinstance(item, kind):
            return cast(bindparam(name, type_=_ArrayText(join), **value), ARRAY(item))
    return cast(bindparam(name, type_=ARRAY(item), **value), ARRAY(item))


def unnest(
    name: str, columns: Mapping[str, TypeEngine[Any]], values: Mapping[str, Any] | None = None
) -> TableValuedAlias:
    """A table from one array parameter per column, `<name>_<column>`, with a `position`.

    Their `values` are given here or on execution. Shorter arrays are padded with NULL.
    """
    arrays = [array(f"{name}_{column}", item, values or {}) for column, item in columns.items()]
    typed = [Column(column, item) for column, item in columns.items()]
    function = func.unnest(*arrays).table_valued(*typed, with_ordinality="position")
    return function.render_derived(name=f"_{name}")
