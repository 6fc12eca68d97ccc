"""Statements whose rows lead to further writes, as a finished job leads to a row of history.

On PostgreSQL a `Chain` is one statement, in which each further write is a CTE. Citus cannot tell
which node needs the rows that an INSERT reads from another CTE. It sends them to all, and so one
node that is down would stop every tenant. There the statement therefore only selects the rows of
each `FollowUp`, and they are inserted afterwards, in the same transaction.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from sqlalchemy import (
    CTE,
    JSON,
    Column,
    ColumnElement,
    CompoundSelect,
    Connection,
    Insert,
    Text,
    TypeDecorator,
    cast,
    column,
    func,
    null,
    select,
    true,
    union_all,
)
from sqlalchemy.dialects.postgresql import DOMAIN, JSONB, array
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.types import TypeEngine

from sqla_queue.db import precompiled
from sqla_queue.db.citus import is_citus
from sqla_queue.db.expressions import AnySelect, constant, json_text
from sqla_queue.db.precompiled import Rows
from sqla_queue.db.transactions import in_transaction
from sqla_queue.internals.expressions import TableExpression

Query: TypeAlias = "AnySelect | CompoundSelect[*tuple[Any, ...]]"
Parameters = Mapping[str, Any]

_DIALECT = PGDialect()  # type: ignore[no-untyped-call]
_MOST_CHARACTERS = 2**24
"""How much one INSERT is sent. A JSONB value holds at most 256 MB."""


@dataclass(frozen=True, eq=False)
class FollowUp:
    """`INSERT ... SELECT` of `rows`, which come from the other CTEs of a `Chain`."""

    name: str
    insert: Insert
    keys: Sequence[str]
    rows: Query

    @cached_property
    def cte(self) -> CTE:
        return self.insert.from_select(self.keys, self.rows).cte(self.name)

    def as_json(self) -> ColumnElement[str]:
        """Each row as an object of texts, since text is the one form that every type reads back."""
        names = array([constant(each.name) for each in self._columns])
        values = array([cast(value, Text) for value in self.rows.subquery().c])
        return cast(func.jsonb_object(names, values), Text)

    @cached_property
    def from_json(self) -> Insert:
        """The INSERT of the parameter `follow_up`, an array of what `as_json()` has selected."""
        elements = func.jsonb_array_elements(json_text("follow_up"))
        texts = elements.table_valued(column("value", JSONB), name="_texts")
        record = func.jsonb_populate_record(_NoRow(self._columns[0].table), texts.c.value)
        typed = record.table_valued(*(each.name for each in self._columns), name="_typed")
        # In a JSON column, that function would store the text as one JSON string.
        values = (
            cast(texts.c.value.op("->>")(constant(each.name)), each.type)
            if _is_json(each.type)
            else typed.c[each.name]
            for each in self._columns
        )
        return self.insert.from_select(self.keys, select(*values).join_from(texts, typed, true()))

    @property
    def _columns(self) -> list[Column[Any]]:
        table: Any = self.insert.table
        return [table.c[key] for key in self.keys]


class Chain:
    """A query and the writes that go with it. `whole` is all of it as one statement."""

    def __init__(self, query: Query, *writes: CTE | FollowUp) -> None:
        self._query, self._writes = query, writes
        self._follow_ups = [each for each in writes if isinstance(each, FollowUp)]

    @cached_property
    def whole(self) -> Query:
        ctes = (each.cte if isinstance(each, FollowUp) else each for each in self._writes)
        return self._query.add_cte(*ctes)

    def execute(self, connection: Connection, parameters: Parameters | None = None) -> Rows:
        """Run it, and return the query's rows."""
        return self._run(_execute, connection, parameters or {})

    def fetch(self, connection: Connection, parameters: Parameters) -> Rows:
        """The same through `precompiled.fetch()`, for a chain that is built once."""
        return self._run(precompiled.fetch, connection, parameters)

    def _run(self, run: Callable[..., Rows], connection: Connection, given: Parameters) -> Rows:
        if not (self._follow_ups and is_citus(connection)):
            return run(connection, self.whole, given)
        with in_transaction(connection):
            rows = run(connection, self._without_inserts, given)
            for number, follow_up in enumerate(self._follow_ups):
                for part in _in_parts([row[-1] for row in rows if row[-2] == number]):
                    connection.execute(follow_up.from_json, {"follow_up": f"[{','.join(part)}]"})
        return [row[:-2] for row in rows if row[-2] is None]

    @cached_property
    def _without_inserts(self) -> Query:
        """Select the query's rows and each follow-up's. Those end in its number and their JSON."""
        own = self._query.subquery("_own")
        padding = [null()] * len(own.c)
        others = (
            select(*padding, constant(number), each.as_json())
            for number, each in enumerate(self._follow_ups)
        )
        ctes = (each for each in self._writes if isinstance(each, CTE))
        return union_all(select(own, null(), null()), *others).add_cte(*ctes)


def _execute(connection: Connection, statement: Query, parameters: Parameters) -> Rows:
    return connection.execute(statement, parameters).all()


def _in_parts(texts: list[str]) -> list[list[str]]:
    parts: list[list[str]] = []
    size = _MOST_CHARACTERS
    for text in texts:
        if (size := size + len(text)) > _MOST_CHARACTERS:
            parts.append([])
            size = len(text)
        parts[-1].append(text)
    return parts


def _is_json(kind: TypeEngine[Any]) -> bool:
    kind = kind.dialect_impl(_DIALECT)  # which chooses among its variants
    if isinstance(kind, TypeDecorator):
        return _is_json(kind.impl_instance)
    return _is_json(kind.data_type) if isinstance(kind, DOMAIN) else isinstance(kind, JSON)


class _NoRow(TableExpression):
    """NULL of a table's row type."""

    inherit_cache = True


@compiles(_NoRow)
def _no_row(element: _NoRow, compiler: SQLCompiler, **_: Any) -> str:
    return f"CAST(NULL AS {compiler.preparer.format_table(element.table)})"
