"""Telling Citus from plain PostgreSQL, and which of its layouts a queue can work in.

What counts is whether the server has loaded Citus, and not where the queue's tables are. They can
be distributed at any moment, under running workers, whereas loading Citus takes a restart.
"""

from contextlib import suppress
from functools import lru_cache
from typing import TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import (
    CTE,
    ColumnElement,
    Connection,
    Dialect,
    Table,
    Update,
    case,
    column,
    exists,
    func,
    select,
    table,
    text,
    update,
)
from sqlalchemy.sql.visitors import HasTraverseInternals

from sqla_queue.db.expressions import Condition, TableOid, constant
from sqla_queue.errors import SchemaError
from sqla_queue.schema.columns import QueueColumns

T = TypeVar("T")

_DISTRIBUTED = table(
    "pg_dist_partition",
    *map(column, ["logicalrelid", "partmethod", "repmodel", "colocationid"]),
    schema="pg_catalog",
).c
_HAS_CATALOGUE = select(func.to_regclass(constant("pg_catalog.pg_dist_partition")).is_not(None))

_answers: WeakKeyDictionary[Dialect, bool] = WeakKeyDictionary()  # each engine has its own dialect


def is_citus(connection: Connection) -> bool:
    """This asks the server once for each engine."""
    answer = _answers.get(connection.dialect)
    return look_for_citus(connection) if answer is None else answer


def is_known(dialect: Dialect) -> bool:
    """Whether an engine has been found to lead to Citus. No I/O."""
    return _answers.get(dialect, False)


def look_for_citus(connection: Connection) -> bool:
    if connection.dialect.name != "postgresql":
        return False
    # If the question fails, so does the caller's next statement, which raises properly.
    with suppress(connection.dialect.loaded_dbapi.Error):
        cursor = connection.connection.cursor()
        cursor.execute("SELECT current_setting('citus.version', true) IS NOT NULL")
        _answers[connection.dialect] = bool(cursor.fetchall()[0][0])
        cursor.close()
    return _answers.get(connection.dialect, False)


def has_extension(connection: Connection) -> bool:
    """Whether this database has Citus's catalogue."""
    return is_citus(connection) and bool(connection.scalar(_HAS_CATALOGUE))


def _spread_of(connection: Connection, table: Table) -> str | None:
    """How a table lies on several nodes, in words, or `None` if it lies on one server."""
    if not has_extension(connection):
        return None
    spread = case(
        (_DISTRIBUTED.partmethod != constant("n"), constant("distributed by a column")),
        (_DISTRIBUTED.repmodel == constant("t"), constant("a reference table")),
    )
    is_it = _DISTRIBUTED.logicalrelid == TableOid(table)
    words: str | None = connection.scalar(select(spread).where(is_it))
    return words


def is_distributed(connection: Connection, table: Table) -> bool:
    return has_extension(connection) and bool(connection.scalar(select(_is_on_a_node(table))))


def _is_on_a_node(table: Table) -> Condition:
    """Tables that Citus manages on the coordinator are in no group of colocated shards."""
    is_it = _DISTRIBUTED.logicalrelid == TableOid(table)
    return exists().where(is_it, _DISTRIBUTED.colocationid != constant(0))


def may_commit_apart(table: Table) -> Condition:
    """Whether a table's rows may be on another server than the application's that they go with.

    They are not if it is in a distributed schema, and no table is distributed by a column.
    """
    return ~_is_on_a_node(table) | exists().where(_DISTRIBUTED.partmethod != constant("n"))


def refuse_layout(connection: Connection, c: QueueColumns) -> None:
    """A claim locks the first rows of a whole table, which Citus cannot do across servers."""
    for each in c.tables:
        if how := _spread_of(connection, each):
            raise SchemaError(
                f"Table {each.fullname} is {how}, and Citus cannot claim jobs from such a table. "
                "Two layouts work: keep the queue's tables on the coordinator, beside your "
                f"distributed tables (SELECT undistribute_table('{each.fullname}')), or give each "
                "tenant a distributed schema with its own (citus_schema_distribute() and schemas=)"
            )


def as_subquery(value: ColumnElement[T]) -> ColumnElement[T]:
    """The same value, in the form that an UPDATE or a DELETE needs if it isn't immutable.

    Otherwise Citus refuses the time, or a function such as `concat()`, within CASE, COALESCE and
    RETURNING, or together with a column.
    """
    return select(value).correlate_except(None).scalar_subquery()


def with_own_cte(statement: Update, cte: CTE) -> Update:
    """The same UPDATE, with `cte` and all that this reads nested in it, as it needs to be a CTE.

    Citus may run each CTE of a statement by itself. It then refuses those that are recursive, and
    joins by address with another's rows.
    """
    ctes: dict[str, CTE] = {}
    # `visitors.iterate()` would walk a CTE again for each of its uses, which takes minutes.
    parts: list[HasTraverseInternals] = [cte]
    seen = {id(cte)}
    for part in parts:
        if isinstance(part, CTE):
            ctes.setdefault(part.name, part)  # a recursive CTE has an earlier self of its name
        for child in part.get_children():
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    return statement.add_cte(*ctes.values(), nest_here=True)


def hold_in_place(connection: Connection, table: Table, *row: Condition) -> None:
    """Keep a table, or the shard of one `row`, on its node until the transaction ends.

    Call this before taking row locks that later writes rely on. A move waits only for transactions
    that have written, and leaves the locks of all others behind on the old node. An UPDATE of no
    rows counts as writing. The tables of a distributed schema move together, so one holds all.
    """
    if is_citus(connection):
        connection.execute(_update_nothing(table).where(*row))


@lru_cache(maxsize=1024)
def _update_nothing(table: Table) -> Update:
    writable = [each for each in table.columns if not (each.computed or each.identity)]
    kept = [*writable[:1], *(each for each in writable if each.onupdate is not None)]
    return update(table).values({each: each for each in kept}).where(text("ctid = '(0,0)'"))
