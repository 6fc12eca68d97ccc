"""What loading and writing a handler's objects needs to know of their mapped class."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from sqlalchemy import ARRAY, Column, Dialect, Table, TypeDecorator
from sqlalchemy.orm import MANYTOONE, Mapper
from sqlalchemy.types import NullType, TypeEngine

from sqla_queue.handling.listeners import has_listeners

_LAZY = ("select", True, "dynamic", "write_only", "raise", "raise_on_sql")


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
        self.stands_for: dict[str, tuple[str, ...]] = {key: (key,) for key in self.columns}
        """The columns behind each attribute: itself, or a relationship's foreign key."""
        for each in mapper.relationships:
            if each.direction is MANYTOONE:
                local = (self.attribute_of.get(column) for column in each.local_columns)
                self.stands_for[each.key] = tuple(filter(None, local))
        self.loaded = [each.key for each in mapper.column_attrs if not each.deferred]
        """The attributes that a query loads."""
        self.is_one_row = (
            mapper.polymorphic_on is None
            and all(key in self.columns for key in self.loaded)
            and all(each.lazy in _LAZY for each in mapper.relationships)
        )
        """Is an instance nothing but the columns of one row, with no eager loads?"""
        self.custom = {key for key, column in self.columns.items() if is_custom(column.type)}

    @property
    def runs_code_on_load(self) -> bool:
        return has_listeners(self.mapper.class_manager.dispatch, ["load"])


@lru_cache(maxsize=1024)
def model_of(mapper: Mapper[Any]) -> Model:
    return Model(mapper)


def is_custom(type_: TypeEngine[Any]) -> bool:
    """Does converting its values run the application's code?"""
    if isinstance(type_, ARRAY):
        return is_custom(type_.item_type)
    return not type(type_).__module__.startswith("sqlalchemy.")


class ConvertedByJob(TypeDecorator[Any]):
    """Stands in for a custom type in a statement that serves several jobs.

    Such a type may depend on who is asking, as a cipher with a key for each tenant does. So each
    job converts its own parameters beforehand, and gets its results as functions to call.
    """

    impl = NullType
    cache_ok = True

    def __init__(self, wrapped: TypeEngine[Any]) -> None:
        self.impl = self.wrapped = wrapped  # type: ignore[assignment]

    def bind_processor(self, dialect: Dialect) -> None:
        return None

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Any], Any]:
        convert = self.impl_instance.result_processor(dialect, coltype) or (lambda value: value)
        return partial(partial, convert)


def _has_one_table(mapper: Mapper[Any]) -> bool:
    return isinstance(mapper.persist_selectable, Table)
