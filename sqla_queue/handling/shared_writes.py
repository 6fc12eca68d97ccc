"""Checking, writing and completing several jobs in one transaction."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from operator import itemgetter
from types import NoneType
from typing import Any

from sqlalchemy import (
    Column,
    Connection,
    Executable,
    Table,
    bindparam,
    delete,
    insert,
    select,
    update,
)
from sqlalchemy.orm import Session
from sqlalchemy.schema import sort_tables
from sqlalchemy.types import (
    BigInteger,
    Boolean,
    Date,
    DateTime,
    Double,
    Float,
    Integer,
    Numeric,
    SmallInteger,
    String,
    Text,
    TypeEngine,
    Uuid,
)

from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import hold_in_place
from sqla_queue.db.citus_commits import use_two_phases
from sqla_queue.db.precompiled import fetch
from sqla_queue.handling import lost_updates
from sqla_queue.handling.changes import Changes, Kind, Write
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.models import ConvertedByJob, Model, key_arrays
from sqla_queue.jobs import buffer, finish, steps
from sqla_queue.schema.columns import QueueColumns

_ARRAY_TYPES: dict[type, TypeEngine[Any] | None] = {
    **dict.fromkeys([Integer, BigInteger, SmallInteger, Boolean, Date, DateTime, Numeric, Uuid]),
    **dict.fromkeys([String, Text], Text()),  # a cast to VARCHAR(n) would cut the text short
    **dict.fromkeys([Float, Double], Double()),
}

Shape = tuple[Kind, Model, tuple[str, ...]]
"""What is done to which model, with values for which attributes."""


class NotWritten(Exception):
    """A job has lost its claim, or a row wasn't there to be written. Roll back."""


def rows_of(changes: Changes) -> set[tuple[Table | None, object]]:
    """The existing rows that it writes. One transaction takes only one job for each."""
    return {(write.model.table, write.key) for write in changes.writes if _changes_a_row(write)}


def check(connection: Connection, all_changes: Sequence[Changes]) -> set[Changes]:
    """Lock the rows to be written. Returns the changes whose rows are locked, gone or changed."""
    writes_of: dict[Model, list[tuple[Changes, Write]]] = defaultdict(list)
    for changes in all_changes:
        for write in filter(_changes_a_row, changes.writes):
            writes_of[write.model].append((changes, write))
    failed: set[Changes] = set()
    for model, writes in writes_of.items():
        assert model.table is not None
        hold_in_place(connection, model.table)
        keys = [write.key for _, write in writes]
        names = tuple(sorted({key for _, write in writes for key in write.seen}))
        rows = fetch(connection, _lock_unless_locked(model, names), key_arrays(keys))
        stored = {row[0]: dict(zip(names, row[1:], strict=True)) for row in rows}
        for position, (changes, write) in enumerate(writes, 1):
            values = stored.get(position)
            if changes.variables.run(lost_updates.differs, model, write.seen, values):
                failed.add(changes)
    return failed


def write(
    connection: Connection,
    c: QueueColumns,
    all_changes: Sequence[Changes],
    jobs: list[ClaimedJob],
    entries: Sequence[steps.Entry],
) -> None:
    """Write the changes, complete the jobs, and store the steps of others."""
    in_order = _statements(all_changes)
    for (kind, model, keys), writes in in_order:
        if kind == "update":
            _update_all(connection, model, keys, writes)
        elif kind == "insert":
            _insert_all(connection, model, keys, writes)
    if enqueued := [entry for changes in all_changes for entry in changes.enqueued]:
        # The session never connects. It notes that this transaction has told the workers.
        buffer.write(Session(), lambda _: connection, enqueued)
    results = [job.result for job in jobs]
    if jobs and finish.complete_and_count(connection, c, jobs, results, only_done=True) < len(jobs):
        raise NotWritten
    if entries and c.as_jobs and len(steps.write(connection, c.as_jobs, entries)) < len(entries):
        raise NotWritten
    # Last, since a row that is its own job has to be there for the completion to be fenced.
    for (kind, model, _), writes in reversed(in_order):
        if kind == "delete":
            _execute(connection, _delete(model), writes)
    use_two_phases(connection)


def _statements(all_changes: Sequence[Changes]) -> list[tuple[Shape, list[Write]]]:
    """Writes of one shape go in one statement. Parents come first, and inserts keep their order."""
    groups: dict[Table, dict[tuple[int, Shape], list[Write]]] = defaultdict(dict)
    for changes in all_changes:
        latest: dict[Table, tuple[int, Shape]] = {}
        for each in changes.writes:
            if each.kind == "insert" or _changes_a_row(each):
                table, shape = each.model.table, (each.kind, each.model, tuple(sorted(each.values)))
                assert table is not None
                turn = 0
                if each.kind == "insert":
                    turn, earlier = latest.get(table, (1, shape))
                    turn += earlier != shape
                    latest[table] = turn, shape
                groups[table].setdefault((turn, shape), []).append(each)
    return [
        (shape, writes)
        for table in _parents_first(frozenset(groups))
        for (_, shape), writes in sorted(groups[table].items(), key=lambda group: group[0][0])
    ]


def _changes_a_row(write: Write) -> bool:
    return write.kind == "delete" or (write.kind == "update" and bool(write.values))


def _execute(connection: Connection, statement: Executable, writes: list[Write]) -> None:
    result = connection.execute(statement, [_parameters(each) for each in writes])
    if 0 <= result.rowcount < len(writes):  # a trigger or a policy has passed over a row
        raise NotWritten


def _update_all(
    connection: Connection, model: Model, keys: tuple[str, ...], writes: list[Write]
) -> None:
    """One statement for all the rows if their values fit in arrays, or else one for each."""
    statement = _update_from_arrays(model, keys)
    if statement is None or not (arrays := _value_arrays(model, keys, writes)):
        _execute(connection, _update(model, keys), writes)
    elif len(
        fetch(connection, statement, arrays | key_arrays([each.key for each in writes]))
    ) < len(writes):
        raise NotWritten


def _value_arrays(model: Model, keys: tuple[str, ...], writes: list[Write]) -> dict[str, Any]:
    """The parameters of a statement that takes arrays, or none if a value doesn't fit."""
    arrays = {
        f"wanted_value{n}": [each.values[key] for each in writes] for n, key in enumerate(keys)
    }
    columns = (model.columns[key] for key in keys)
    return arrays if all(map(_fit_in_array, columns, arrays.values())) else {}


def _fit_in_array(column: Column[Any], values: list[Any]) -> bool:
    """Would each be stored just as if it were a parameter of its own?"""
    expected = column.type.python_type
    if expected is datetime:  # a cast from text would drop or make up a time zone
        has_zone = getattr(column.type, "timezone", False)
        return all(
            v is None or (type(v) is datetime and bool(v.tzinfo) is has_zone) for v in values
        )
    return {*map(type, values)} <= {expected, NoneType}


def _insert_all(
    connection: Connection, model: Model, keys: tuple[str, ...], writes: list[Write]
) -> None:
    """The rows travel in arrays if their values fit, which takes a fraction of the time."""
    statement, returned = _insert(model, keys)
    from_arrays = _insert_from_arrays(model, keys)
    if from_arrays is not None and (arrays := _value_arrays(model, keys, writes)):
        made = fetch(connection, from_arrays, arrays)
        if len(made) < len(writes):
            raise NotWritten
        found: Sequence[Any] = sorted(made, key=itemgetter(returned.index(model.key[0])))
    else:
        names = [(key, model.columns[key].key) for key in keys]
        rows = [{name: each.parameters[key] for key, name in names} for each in writes]
        result = connection.execute(statement, rows)
        found = result.all() if returned else ()
    for each, row in zip(writes, found, strict=False):
        each.generated = dict(zip(returned, row, strict=True))


def _parameters(write: Write) -> dict[str, Any]:
    parameters = {f"new_value_{key}": value for key, value in write.parameters.items()}
    return parameters | {f"key_part_{index}": part for index, part in enumerate(write.key)}


@lru_cache(maxsize=256)
def _parents_first(tables: frozenset[Table]) -> list[Table]:
    return sort_tables(sorted(tables, key=str))


def _value(model: Model, key: str, name: str) -> Any:
    column = model.columns[key]
    return bindparam(
        name, type_=ConvertedByJob(column.type) if key in model.custom else column.type
    )


def _is_row(model: Model) -> list[Any]:
    return [part == bindparam(f"key_part_{n}") for n, part in enumerate(model.mapper.primary_key)]


@lru_cache(maxsize=1024)
def _lock_unless_locked(model: Model, names: tuple[str, ...]) -> Executable:
    return model.select_wanted(names).with_for_update(
        of=model.table, key_share=True, skip_locked=True
    )


@lru_cache(maxsize=1024)
def _update(model: Model, keys: tuple[str, ...]) -> Executable:
    assert model.table is not None
    values = {model.columns[key]: _value(model, key, f"new_value_{key}") for key in keys}
    return update(model.table).where(*_is_row(model)).values(values)


def _array_types(model: Model, keys: tuple[str, ...]) -> dict[str, TypeEngine[Any]]:
    """The types of `_value_arrays()`, or none if a column's cannot travel in an array."""
    types = [model.columns[key].type for key in keys]
    if model.custom.intersection(keys) or not all(type(each) in _ARRAY_TYPES for each in types):
        return {}
    return {f"value{n}": _ARRAY_TYPES[type(each)] or each for n, each in enumerate(types)}


@lru_cache(maxsize=1024)
def _insert_from_arrays(model: Model, keys: tuple[str, ...]) -> Executable | None:
    """Only for a key that counts up, by which the returned rows are matched with their objects."""
    assert model.table is not None
    key, *others = model.mapper.primary_key
    is_counted = key is model.table.autoincrement_column and not others and model.key[0] not in keys
    if not (is_counted and (types := _array_types(model, keys))) or model.custom:
        return None
    counter = model.columns[model.key[0]]
    is_serial = counter.server_default is None and counter.default is None
    if not (is_serial or (counter.identity and (counter.identity.increment or 1) > 0)):
        return None
    wanted = unnest("wanted", types)
    rows = select(*(wanted.c[name] for name in types)).order_by(wanted.c.position)
    statement = insert(model.table).from_select([model.columns[key] for key in keys], rows)
    return statement.returning(*(each for key, each in model.columns.items() if key not in keys))


@lru_cache(maxsize=1024)
def _update_from_arrays(model: Model, keys: tuple[str, ...]) -> Executable | None:
    assert model.table is not None
    if not (types := _array_types(model, keys)):
        return None
    wanted, is_wanted = model.wanted(types)
    values = {model.columns[key]: wanted.c[name] for key, name in zip(keys, types, strict=True)}
    return update(model.table).where(is_wanted).values(values).returning(wanted.c.position)


@lru_cache(maxsize=1024)
def _delete(model: Model) -> Executable:
    assert model.table is not None
    return delete(model.table).where(*_is_row(model))


@lru_cache(maxsize=1024)
def _insert(model: Model, keys: tuple[str, ...]) -> tuple[Executable, list[str]]:
    assert model.table is not None
    converted = model.custom.intersection(keys)
    values = {model.columns[k]: _value(model, k, model.columns[k].key) for k in converted}
    statement = insert(model.table).values(values) if values else insert(model.table)
    if returned := [key for key in model.columns if key not in keys]:
        columns = (model.selected(k) if k in model.custom else model.columns[k] for k in returned)
        return statement.returning(*columns, sort_by_parameter_order=True), returned
    return statement, returned
