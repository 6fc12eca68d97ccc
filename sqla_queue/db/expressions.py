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
    Table,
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
from sqlalchemy.sql.selectable import FromClause
from sqlalchemy.sql.visitors import InternalTraversal

from sqla_queue.schema.columns import DEFAULT_QUEUE, JobColumns, QueueColumns

if TYPE_CHECKING:
    AnySelect = Select[*tuple[Any, ...]]
    AnyRow = Row[*tuple[Any, ...]]
else:
    AnySelect, AnyRow = Select, Row

Values = dict[Column[Any], Any]
Condition = ColumnElement[bool]

# A claim shares its statement, and so its parameters, with the UPDATE that finishes other rows.
_CLAIM_PARAMETERS = {"claim_limit", "lease_seconds", "new_token", "worker_name"}
_NEEDS_ESCAPE = re.compile(r"[^A-Za-z0-9_ .,:*/-]")

# Not now(), which stands still for as long as a transaction lasts.
NOW = func.statement_timestamp(type_=DateTime(timezone=True))


def from_now(seconds: Any) -> ColumnElement[Any]:
    return NOW + literal_column("interval '1 second'", Interval).op("*", precedence=8)(seconds)


def epoch(time: ColumnElement[Any]) -> ColumnElement[float]:
    return func.date_part(constant("epoch"), time, type_=Double)


def constant(value: str | int) -> ColumnElement[Any]:
    """A value that never changes, written into the statement so that generic plans can see it."""
    if isinstance(value, int):
        return literal_column(str(int(value)), Integer)
    escaped = _NEEDS_ESCAPE.sub(lambda found: f"\\U{ord(found[0]):08x}", value)
    return literal_column(f"'{value}'" if escaped == value else f"E'{escaped}'", Text)


def one_of(column: ColumnElement[str], values: Iterable[str]) -> Condition:
    constants = [constant(value) for value in values]
    return column.in_(constants) if constants else false()


def has_status(c: QueueColumns, status: str) -> Condition:
    """Selects by status, through that status's partial index."""
    return c.status == constant(status)


def still_has_status(c: QueueColumns, status: str) -> Condition:
    """Checks the status of a row found by key, in words that no partial index matches.

    With stale statistics, the planner would take such an index for empty and scan all of it.
    """
    return c.status.is_not_distinct_from(constant(status))


def queue_in(c: QueueColumns, source: FromClause) -> ColumnElement[str]:
    return source.c.queue if isinstance(c, JobColumns) else cast(constant(DEFAULT_QUEUE), Text)


def json_text(name: str) -> ColumnElement[Any]:
    """A parameter that holds JSON that is encoded already."""
    return cast(bindparam(name, type_=Text), JSONB)


def update_queue(c: QueueColumns, values: Values, model: Any = None) -> Update:
    """An UPDATE of queue columns alone, which the model's `onupdate` columns take no note of."""
    # A column that shares its name with a parameter would be set from it, unless set here.
    parts = (part for value in values.values() for part in visitors.iterate(value))
    names = {part.key for part in parts if isinstance(part, BindParameter)} | _CLAIM_PARAMETERS
    untouched = {
        column: column
        for column in c.table.columns
        if column.onupdate is not None or column.key in names
    }
    return update(model or c.table).values({**untouched, **values})


class TableOid(ColumnElement[int]):
    """`'table'::regclass`, following `schema_translate_map` as the table's name does."""

    inherit_cache = True
    _traverse_internals = [("table", InternalTraversal.dp_clauseelement)]  # noqa: RUF012
    type = BigInteger()

    def __init__(self, table: Table) -> None:
        self.table = table


@compiles(TableOid)
def _table_oid(element: TableOid, compiler: SQLCompiler, **_: Any) -> str:
    return f"CAST(to_regclass($name${compiler.preparer.format_table(element.table)}$name$) AS oid)"
