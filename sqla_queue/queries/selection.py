"""From the ids, handles, records or instances that name jobs, to keys and SQL conditions."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    Column,
    Enum,
    Integer,
    String,
    Uuid,
    any_,
    bindparam,
    cast,
    inspect,
    select,
    tuple_,
)
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Session

from sqla_queue.codec import jsonb
from sqla_queue.db.arrays import unnest
from sqla_queue.db.conditions import as_condition
from sqla_queue.db.expressions import Condition
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.queries.parsing import is_in_range, value_from_text
from sqla_queue.queries.records import JobRecord
from sqla_queue.schema.columns import Key, QueueColumns


def autoflush(session: Session) -> None:
    """Flush as a query through the session would, so that new jobs have their ids."""
    if session.autoflush:
        session.flush()


def key_of(session: Session, c: QueueColumns, job: Any) -> Key:
    autoflush(session)
    return _key(c, job)


def selection(
    session: Session, c: QueueColumns, jobs: Any, where: Condition | None
) -> list[Condition]:
    if jobs is None and where is None:
        raise ArgumentError("Name the jobs, or pass where=. To mean all of them, pass where=true()")
    autoflush(session)
    conditions = [] if where is None else [as_condition(where)]
    # A subclass's queue has only that subclass's rows, and `where` may name columns of its own
    # table. A subquery on the mapper covers both.
    if c.mapper.inherits:
        ours = select(*c.keys).select_from(c.mapper).where(*conditions).correlate(None)
        conditions = [tuple_(*c.keys).in_(ours)]
    if jobs is not None:
        is_key = isinstance(jobs, tuple) and len(c.keys) > 1 and not _are_jobs(c, jobs)
        is_one = is_key or isinstance(jobs, str | bytes | c.mapper.class_)
        many = jobs if isinstance(jobs, Iterable) and not is_one else [jobs]
        conditions.append(_is_among(c, list(dict.fromkeys(_key(c, job) for job in many))))
    return conditions


def _is_among(c: QueueColumns, keys: list[Key]) -> Condition:
    """Where statistics say that few jobs have a status, a join compares each with every key.

    An array is searched by index or by hash whatever they say, but it holds only one column.
    """
    if len(c.keys) > 1:
        return same_row(c, unnest("rows", key_types(c), key_parameters("rows", c, keys)))
    [column] = c.keys
    listed = ARRAY(column.type)
    return column == any_(cast(bindparam(None, [key for [key] in keys], listed), listed))


def _are_jobs(c: QueueColumns, items: tuple[Any, ...]) -> bool:
    return all(isinstance(item, tuple | JobRecord | c.mapper.class_) for item in items)


def _key(c: QueueColumns, job: Any) -> Key:
    if isinstance(job, JobHandle | JobRecord):
        job = job.id
    elif isinstance(job, c.mapper.class_):
        job = inspect(job).identity
    if job is None:
        raise ArgumentError("The job has no id yet, or was rolled back: flush or commit it first")
    key = job if isinstance(job, tuple) else (job,)
    if len(key) != len(c.keys):
        names = ", ".join(column.name for column in c.keys)
        raise ArgumentError(f"A row of {c.table.name} is named by ({names}), not by {job!r:.80}")
    return tuple(map(_checked_part, c.keys, key))


def _checked_part(column: Column[Any], value: Any) -> Any:
    """One part of a key, which may be given as text, as a value of its column's type.

    The server would abort the caller's transaction over a value that doesn't fit, so it is refused
    here.
    """
    type_ = column.type
    try:
        if isinstance(type_, Uuid) or (isinstance(type_, Integer) and isinstance(value, str)):
            return value_from_text(column, str(value))
        if isinstance(type_, Integer):
            fits = type(value) is int and is_in_range(type_, value)
        elif isinstance(type_, String) and not isinstance(type_, Enum):
            # A cast would cut text that is too long, and the rest might name another row.
            fits = isinstance(value, str) and len(value) <= (type_.length or len(value))
            fits = fits and jsonb.is_storable_text(value)
        else:
            fits = True
    except ArgumentError:
        fits = False
    if not fits:
        raise ArgumentError(
            f"{value!r:.80} cannot be the {column.name} of a row of {column.table.name}, "
            f"which is {type_}"
        )
    return value
