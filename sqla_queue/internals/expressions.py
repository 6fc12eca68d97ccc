"""What building our statements and following claimed instances needs of SQLAlchemy."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BindParameter, ClauseElement, ColumnElement, Table, bindparam, column
from sqlalchemy.orm import InstanceState, QueryContext
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.visitors import InternalTraversal


class TableExpression(ColumnElement[int]):
    """An expression that names a table without adding it to FROM, and is cached per table."""

    inherit_cache = True
    _traverse_internals = [("table", InternalTraversal.dp_clauseelement)]  # noqa: RUF012

    def __init__(self, table: Table) -> None:
        self.table = table


def system_column(table: Table, name: str) -> ColumnElement[Any]:
    """A column such as `ctid`, qualified by a table that doesn't declare it."""
    return column(name, _selectable=table)


def shape_of(element: ClauseElement) -> tuple[object, Sequence[BindParameter[Any]]] | None:
    """A key that ignores the values of parameters, and those parameters.

    Returns `None` for an element that SQLAlchemy cannot cache.
    """
    key = element._generate_cache_key()
    return None if key is None else (key.key, key.bindparams)


def renamed(parameter: BindParameter[Any], name: str) -> BindParameter[Any]:
    """A copy of a parameter under a fixed name."""
    copy = bindparam(
        name,
        parameter.effective_value,
        parameter.type,
        expanding=parameter.expanding,
        literal_execute=parameter.literal_execute,
    )
    copy.expand_op = parameter.expand_op  # an empty list is written differently after NOT IN
    return copy


def has_expanding_parameters(compiled: SQLCompiler) -> bool:
    """Whether the statement's text depends on its values, as that of `IN (...)` does."""
    return bool(compiled.post_compile_params)


def print_as_postgresql(statement: ClauseElement) -> None:
    """Make `str(statement)` show PostgreSQL's own clauses, such as SKIP LOCKED."""
    statement.stringify_dialect = "postgresql"


def executed_statement(context: QueryContext | None) -> object:
    """In a `load` or `refresh` event, the statement that the application gave its session."""
    return getattr(context, "user_passed_query", None)


def loaded_values(state: InstanceState[Any]) -> dict[str, Any]:
    """A copy of an instance's attributes, without the reference to SQLAlchemy's state.

    Kept in that state's `info`, the reference would be a cycle and delay freeing the instance.
    """
    values = state.dict.copy()
    del values[state.manager.STATE_ATTR]
    return values
