"""The INSERT of jobs that each have their own values. `bulk.py` has one for many alike.

Several jobs travel as one array for each column. A VALUES list costs ten times as much to build,
to parse and to plan, so it is left to the columns that an array cannot carry faithfully.
"""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    ColumnElement,
    Connection,
    DateTime,
    Double,
    Executable,
    Integer,
    Interval,
    SmallInteger,
    String,
    Text,
    Uuid,
    bindparam,
    cast,
    func,
    select,
)
from sqlalchemy.dialects.postgresql import JSONB, Insert, insert
from sqlalchemy.types import TypeEngine

from sqla_queue.db.arrays import array
from sqla_queue.db.citus import is_citus
from sqla_queue.db.expressions import AnyRow, from_now
from sqla_queue.jobs import notify
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.multirow import chunks
from sqla_queue.schema.columns import JobColumns, per_model

DELAY = "delay_seconds"
"""Among a job's values, the seconds from now at which it is due."""
PAYLOAD = "payload_json"
"""Among a job's values, its arguments as JSON text."""
DUE = from_now(bindparam(DELAY, type_=Double))

JobValues = tuple[JobHandle, dict[str, Any]]


_ITEMS: dict[type, type] = {
    **dict.fromkeys((Text, String), str),
    **dict.fromkeys((SmallInteger, Integer, BigInteger), int),
    Boolean: bool,
    Uuid: UUID,
    DateTime: datetime,
    Interval: timedelta,
}
"""The column types that an array can carry, each with the Python type that its values must have."""
_ENCODED: dict[str, TypeEngine[Any]] = {PAYLOAD: Text(), DELAY: Double(), "headers": Text()}


class Shape(NamedTuple):
    """What decides the text of an INSERT."""

    names: tuple[str, ...]
    as_arrays: bool


def insert_plain(
    connection: Connection, c: JobColumns, rows: list[JobValues], *, notifies: bool = False
) -> None:
    if notifies and is_citus(connection):  # the INSERT may run on a node, where nobody listens
        notifies = False
        connection.execute(select(*notifying(c, True)))
    values = [each for _, each in rows]
    inserted = execute(connection, c, values, lambda shape: _returning_ids(c, shape, notifies))
    for (handle, _), row in zip(rows, inserted, strict=True):
        handle.id = row[0]


@per_model
def _returning_ids(c: JobColumns, shape: Shape, notifies: bool) -> Executable:
    returned = (c.id, *notifying(c, notifies))
    return insert_jobs(c, shape).returning(*returned, sort_by_parameter_order=True)


def execute(
    connection: Connection,
    c: JobColumns,
    values: Sequence[dict[str, Any]],
    statement_for: Callable[[Shape], Executable],
) -> Sequence[AnyRow]:
    """Insert jobs in order, by a statement that is built on `insert_jobs()`, and return its rows.

    The jobs name the same columns, and agree on any other parameter.
    """
    names = tuple(values[0])
    if len(values) == 1 or is_citus(connection) or not _fit_in_arrays(c, values):
        return connection.execute(statement_for(Shape(names, False)), values).all()
    statement, rows = statement_for(Shape(names, True)), list[AnyRow]()
    for chunk in chunks(values, lambda each: (1, len(each[PAYLOAD]))):
        given: dict[str, Any] = {}
        for place, name in enumerate(names):
            items = map(itemgetter(name), chunk)
            if name == "headers":
                given[_array_name(place)] = [_json(each) for each in items]
            elif name in c.table.c or name in _ENCODED:
                given[_array_name(place)] = list(items)
            else:
                given[name] = next(items)
        rows += connection.execute(statement, given).all()
    return rows


def insert_jobs(c: JobColumns, shape: Shape) -> Insert:
    values: dict[str, Any] = {}
    for place, name in enumerate(shape.names):
        if shape.as_arrays and (name in c.table.c or name in _ENCODED):
            values[name] = func.unnest(array(_array_name(place), _item_type(c, name), {}))
        elif name in (PAYLOAD, DELAY):
            values[name] = bindparam(name, type_=_ENCODED[name])
    values["payload"] = cast(values.pop(PAYLOAD), JSONB)
    if DELAY in values:
        values["run_at"] = from_now(values.pop(DELAY))
    if "headers" in values:
        values["headers"] = cast(values["headers"], JSONB)
    if shape.as_arrays:
        return insert(c.table).from_select(list(values), select(*values.values()))
    return insert(c.table).values(values)


def _fit_in_arrays(c: JobColumns, values: Sequence[dict[str, Any]]) -> bool:
    for name in values[0].keys() - _ENCODED.keys():
        if name in c.table.c:
            allowed = {_ITEMS.get(type(c.table.c[name].type)), NoneType}
            if None in allowed or not allowed.issuperset(map(type, map(itemgetter(name), values))):
                return False
            # psycopg gives a whole array one type, so a naive time could drop the others' offsets.
            if datetime in allowed and any(v[name] and not v[name].tzinfo for v in values):
                return False
    return not c.computes_defaults(beside=values[0])


def _item_type(c: JobColumns, name: str) -> TypeEngine[Any]:
    """A cast to VARCHAR(n) would silently cut text that the column itself refuses."""
    type_ = _ENCODED[name] if name in _ENCODED else c.table.c[name].type
    return Text() if isinstance(type_, String) else type_


def _array_name(place: int) -> str:
    return f"_new_jobs_{place}"


def _json(headers: object) -> str | None:
    return None if headers is None else msgspec.json.encode(headers).decode()


def notifying(c: JobColumns, notifies: bool) -> list[ColumnElement[Any]]:
    """A column that makes an INSERT wake the workers too, which saves a round trip."""
    return [notify.sending(c, notify.NEW_WORK)] if notifies else []
