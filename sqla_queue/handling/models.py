"""What loading and writing a handler's objects needs to know of their mapped class."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from sqlalchemy import (
    ARRAY,
    Column,
    ColumnElement,
    Dialect,
    FromClause,
    Table,
    TypeDecorator,
    and_,
    bindparam,
    select,
    tuple_,
    type_coerce,
)
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.orm import MANYTOONE, Mapper
from sqlalchemy.types import NullType, TypeEngine

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect, Condition
from sqla_queue.db.keys import looks_up
from sqla_queue.handling.hot_rows import RowName
from sqla_queue.handling.listeners import has_listeners
from sqla_queue.schema.columns import Key

_POSTGRESQL = PGDialect()  # type: ignore[no-untyped-call]
_LAZY = ("select", True, "dynamic", "write_only", "raise", "raise_on_sql")
_KEYS_AT_ONCE = 5_000
"""The most keys in one statement, which stays within every driver's limit on parameters."""


class Model:
    def __init__(self, mapper: Mapper[Any]) -> None:
        self.mapper = mapper
        self.name = mapper.base_mapper.local_table.description
        self.table: Table | None = mapper.tables[0] if _has_one_table(mapper) else None  # type: ignore[assignment]
        self.columns: dict[str, Column[Any]] = {
            each.key: each.columns[0]
            for each in mapper.column_attrs
            if isinstance(each.columns[0], Column)
        }
        """The table columns, by attribute."""
        self.attribute_of: dict[Any, str] = {
            c: each.key for each in mapper.column_attrs for c in each.columns
        }
        self.key = [self.attribute_of[column] for column in mapper.primary_key]
        self.stands_for: dict[str, tuple[str, ...]] = {key: (key,) for key in self.columns}
        """The columns behind each attribute: itself, or a relationship's foreign key."""
        for each in mapper.relationships:
            if each.direction is MANYTOONE:
                local = (self.attribute_of.get(column) for column in each.local_columns)
                self.stands_for[each.key] = tuple(filter(None, local))
        self.is_pydantic = hasattr(mapper.class_, "__pydantic_serializer__")
        self.loaded = [each.key for each in mapper.column_attrs if not each.deferred]
        """The attributes that a query loads."""
        self.is_one_row = (
            mapper.polymorphic_on is None
            and all(key in self.columns for key in self.loaded)
            and all(each.lazy in _LAZY for each in mapper.relationships)
        )
        """Is an instance nothing but the columns of one row, with no eager loads?"""
        custom = {key for key, column in self.columns.items() if is_custom(column.type)}
        self.custom = custom.difference(self.key)
        """The attributes that each job converts itself. A key means the same to everybody."""

    def row_name(self, key: Key) -> RowName:
        return self.name, repr(key)

    def selected(self, key: str) -> ColumnElement[Any]:
        """The attribute's column, for a result that goes through `converted()`."""
        column = self.columns[key]
        typed = type_coerce(column, ConvertedByJob(column.type)) if key in self.custom else column
        return typed.label(None)

    def converted(self, values: dict[str, Any]) -> dict[str, Any]:
        if not self.custom:
            return values
        return {key: value() if key in self.custom else value for key, value in values.items()}

    def has_key(self) -> Condition:
        """A condition that takes its parameter from `key_lists()`.

        It compares keys just as the ORM does, which an array of keys can't do for every type.
        """
        key = self.mapper.primary_key
        return (key[0] if len(key) == 1 else tuple_(*key)).in_(bindparam("keys", expanding=True))

    def key_lists(self, keys: Sequence[Key]) -> Iterator[dict[str, Any]]:
        values = [key[0] for key in keys] if len(self.key) == 1 else keys
        for start in range(0, len(values), _KEYS_AT_ONCE):
            yield {"keys": values[start : start + _KEYS_AT_ONCE]}

    def wanted(self, more: Mapping[str, TypeEngine[Any]] = {}) -> tuple[FromClause, Condition]:
        """A table of the keys in `key_arrays()`, and the condition that joins it to their rows."""
        key = self.mapper.primary_key
        wanted = unnest("wanted", {**{f"key{n}": part.type for n, part in enumerate(key)}, **more})
        return wanted, and_(*map(looks_up, key, wanted.c))

    def select_wanted(self, keys: Iterable[str]) -> AnySelect:
        """The position of each row in `key_arrays()`, and then these attributes."""
        wanted, is_wanted = self.wanted()
        columns = select(wanted.c.position, *map(self.selected, keys))
        return columns.join_from(wanted, self.mapper.persist_selectable, is_wanted)

    @property
    def runs_code_on_load(self) -> bool:
        return has_listeners(self.mapper.class_manager.dispatch, ["load"])


@lru_cache(maxsize=1024)
def model_of(mapper: Mapper[Any]) -> Model:
    return Model(mapper)


def key_arrays(keys: Sequence[Key]) -> dict[str, Any]:
    return {f"wanted_key{n}": list(part) for n, part in enumerate(zip(*keys, strict=True))}


def is_custom(type_: TypeEngine[Any]) -> bool:
    """Does converting its values run the application's code?"""
    variant = type_.dialect_impl(_POSTGRESQL)
    if isinstance(variant, ARRAY) and is_custom(variant.item_type):
        return True
    return not all(type(each).__module__.startswith("sqlalchemy.") for each in (type_, variant))


class ConvertedByJob(TypeDecorator[Any]):
    """Stands in for a custom type in a statement that serves several jobs.

    Such a type may depend on who is asking, as a cipher with a key for each tenant does. So each
    job converts its own parameters beforehand, and gets its results as functions to call.
    """

    impl = NullType
    cache_ok = True

    def __init__(self, wrapped: TypeEngine[Any]) -> None:
        self.impl = self.wrapped = wrapped  # type: ignore[assignment]

    def column_expression(self, column: ColumnElement[Any]) -> ColumnElement[Any]:
        own = self.wrapped.column_expression(type_coerce(column, self.wrapped))
        return column if own is None else type_coerce(own, ConvertedByJob(own.type))

    def bind_processor(self, dialect: Dialect) -> None:
        return None

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any]:
        convert = self.impl_instance.result_processor(dialect, coltype) or (lambda value: value)
        return partial(partial, convert)


def _has_one_table(mapper: Mapper[Any]) -> bool:
    return isinstance(mapper.persist_selectable, Table)
