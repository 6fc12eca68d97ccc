"""Small pieces of SQL that the statements share, and the types of statements and rows."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    BigInteger,
    BindParameter,
    Column,
    ColumnElement,
    DateTime,
    Double,
    Integer,
    Interval,
    Row,
    Select,
    Text,
    Update,
    bindparam,
    cast,
    false,
    func,
    literal_column,
    update,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import visitors
from sqlalchemy.sql.compiler import SQLCompiler

from sqla_queue.internals.expressions import TableExpression
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.schema.companions import MAX_IDENTIFIER_BYTES

if TYPE_CHECKING:
    AnySelect = Select[*tuple[Any, ...]]
    AnyRow = Row[*tuple[Any, ...]]
else:
    AnySelect, AnyRow = Select, Row

Values = dict[Column[Any], Any]
Condition = ColumnElement[bool]

# A worker claims and finishes rows in one statement, so every UPDATE may meet the parameters of
# `jobs/claim.py`. See `update_queue()`.
_CLAIM_PARAMETERS = {"claim_bytes", "claim_limit", "lease_seconds", "new_token", "worker_name"}
_NEEDS_ESCAPE = re.compile(r"[^A-Za-z0-9_ .,:*/-]")

# The current time. `now()` would not do, because it stands still during a transaction.
NOW = func.statement_timestamp(type_=DateTime(timezone=True))


def interval(seconds: Any) -> ColumnElement[Any]:
    """A length of time. It is a product, as PostgreSQL 14 parses no more than 2**31 seconds."""
    return literal_column("interval '1 second'", Interval).op("*", precedence=8)(seconds)


def from_now(seconds: Any) -> ColumnElement[Any]:
    return NOW + interval(seconds)


def epoch(time: ColumnElement[Any]) -> ColumnElement[float]:
    """The seconds of a time or a length of time, in an immutable form, as Citus often needs."""
    if isinstance(time.type, DateTime) and time.type.timezone:
        time = func.timezone(literal_column("interval '0'"), time)
    return func.date_part(constant("epoch"), time, type_=Double)


def constant(value: str | float) -> ColumnElement[Any]:
    """A value that never changes, written into the statement so that generic plans can see it."""
    if isinstance(value, int):
        return literal_column(str(int(value)), Integer)
    if isinstance(value, float):
        return literal_column(f"{value:f}", Double)
    escaped = _NEEDS_ESCAPE.sub(lambda found: f"\\U{ord(found[0]):08x}", value)
    return literal_column(f"'{value}'" if escaped == value else f"E'{escaped}'", Text)


def one_of(column: ColumnElement[str], values: Iterable[str]) -> Condition:
    constants = [constant(value) for value in values]
    return column.in_(constants) if constants else false()


def has_status(c: QueueColumns, status: str) -> Condition:
    """Selects by status, through that status's partial index."""
    return c.status == constant(status)


def still_has_status(c: QueueColumns, status: str) -> Condition:
    """Checks the status of a row that is found by key, in a form that no partial index matches.

    With stale statistics, the planner would take such an index for empty and scan all of it.
    """
    return c.status.is_not_distinct_from(constant(status))


def json_text(name: str) -> ColumnElement[Any]:
    """A parameter that holds JSON that is encoded already."""
    return cast(bindparam(name, type_=Text), JSONB)


def update_queue(c: QueueColumns, values: Values, model: Any = None) -> Update:
    """An UPDATE of queue columns alone, which the model's `onupdate` columns take no note of."""
    # SQLAlchemy sets any column that has the name of a parameter from that parameter. Setting a
    # column to itself prevents that, and keeps its `onupdate` from running.
    parts = (part for value in values.values() for part in visitors.iterate(value))
    names = {part.key for part in parts if isinstance(part, BindParameter)} | _CLAIM_PARAMETERS
    untouched = {
        column: column
        for column in c.table.columns
        if column.onupdate is not None or column.key in names
    }
    return update(model or c.table).values({**untouched, **values})


class TableOid(TableExpression):
    """`'table'::regclass`, following `schema_translate_map` as the table's name does."""

    inherit_cache = True
    type = BigInteger()


@compiles(TableOid)
def _table_oid(element: TableOid, compiler: SQLCompiler, **_: Any) -> str:
    name = name_as_text(compiler, compiler.preparer.format_table(element.table))
    return f"CAST(to_regclass({name}) AS oid)"


def name_as_text(compiler: SQLCompiler, name: str) -> str:
    """Quote SQL that names a table or a schema, which may be translated after it is compiled.

    A tenant's schema may be called anything, so its quotes are longer than any name can be.
    """
    is_translated = compiler.schema_translate_map
    quote = f"${'_' * MAX_IDENTIFIER_BYTES}$" if is_translated else "$name$"
    return f"{quote}{name}{quote}"
