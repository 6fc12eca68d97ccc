"""Checking, writing and completing several jobs in one transaction."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Executable, Table, bindparam, delete, insert, update
from sqlalchemy.orm import Session
from sqlalchemy.schema import sort_tables

from sqla_queue.handling import lost_updates
from sqla_queue.handling.changes import Changes, Kind, Write
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.models import ConvertedByJob, Model
from sqla_queue.operations import buffer, outcomes
from sqla_queue.operations.precompiled import fetch
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.sql import finish

Generated = dict[Write, dict[str, Any]]


class Refused(Exception):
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
    failed = set()
    for model, writes in writes_of.items():
        keys = [write.key for _, write in writes]
        columns = {key for _, write in writes for key in write.seen}
        stored = lost_updates.lock(connection, model, keys, columns, skip_locked=True)
        for changes, write in writes:
            if lost_updates.differs(model, write.seen, stored.get(write.key)):
                failed.add(changes)
    return failed


def write(
    connection: Connection, c: QueueColumns, all_changes: Sequence[Changes], jobs: list[ClaimedJob]
) -> Generated:
    """Write the changes and complete the jobs. Returns the values that the database generated."""
    groups: dict[Table, dict[tuple[Kind, Model, tuple[str, ...]], list[Write]]] = {}
    for changes in all_changes:
        for each in changes.writes:
            if each.values or each.kind != "update":
                assert each.model.table is not None
                shape = (each.kind, each.model, tuple(sorted(each.values)))
                groups.setdefault(each.model.table, {}).setdefault(shape, []).append(each)
    in_order = [
        group for table in _parents_first(frozenset(groups)) for group in groups[table].items()
    ]
    generated: Generated = {}
    for (kind, model, keys), writes in in_order:
        if kind == "update":
            _execute(connection, _update(model, keys), writes)
        elif kind == "insert":
            generated |= _insert_all(connection, model, keys, writes)
    if enqueued := [entry for changes in all_changes for entry in changes.enqueued]:
        # The session never connects. It notes that this transaction has told the workers.
        buffer.write(Session(), lambda _: connection, enqueued)
    parameters = outcomes.completion_parameters(c, jobs, [job.result for job in jobs])
    if fetch(connection, c, finish.count_done(c), parameters)[0][0] < len(jobs):
        raise Refused
    # Last, since a row that is its own job has to be there for the completion to be fenced.
    for (kind, model, _), writes in reversed(in_order):
        if kind == "delete":
            _execute(connection, _delete(model), writes)
    return generated


def _changes_a_row(write: Write) -> bool:
    return write.kind == "delete" or (write.kind == "update" and bool(write.values))


def _execute(connection: Connection, statement: Executable, writes: list[Write]) -> None:
    result = connection.execute(statement, [_parameters(each) for each in writes])
    if 0 <= result.rowcount < len(writes):  # a trigger or a policy has passed over a row
        raise Refused


def _insert_all(
    connection: Connection, model: Model, keys: tuple[str, ...], writes: list[Write]
) -> Generated:
    statement, returned = _insert(model, keys)
    names = [(key, model.columns[key].key) for key in keys]
    rows = [{name: each.parameters[key] for key, name in names} for each in writes]
    result = connection.execute(statement, rows)
    if not returned:
        return {}
    values = (dict(zip(returned, row, strict=True)) for row in result.all())
    return dict(zip(writes, values, strict=True))


def _parameters(write: Write) -> dict[str, Any]:
    parameters = {f"new_value_{key}": value for key, value in write.parameters.items()}
    return parameters | {f"key_part_{index}": part for index, part in enumerate(write.key)}


@lru_cache(maxsize=256)
def _parents_first(tables: frozenset[Table]) -> list[Table]:
    return sort_tables(sorted(tables, key=str))


def _value(model: Model, key: str, name: str) -> Any:
    column = model.columns[key]
    is_converted = key in model.custom and not column.primary_key
    return bindparam(name, type_=ConvertedByJob(column.type) if is_converted else column.type)


def _is_row(model: Model) -> list[Any]:
    return [part == bindparam(f"key_part_{n}") for n, part in enumerate(model.mapper.primary_key)]


@lru_cache(maxsize=1024)
def _update(model: Model, keys: tuple[str, ...]) -> Executable:
    assert model.table is not None
    values = {model.columns[key]: _value(model, key, f"new_value_{key}") for key in keys}
    return update(model.table).where(*_is_row(model)).values(values)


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
        columns = (model.columns[key] for key in returned)
        return statement.returning(*columns, sort_by_parameter_order=True), returned
    return statement, returned
