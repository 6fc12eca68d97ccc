"""The ways in which callers name jobs."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import select, tuple_
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state

from sqla_queue.errors import ArgumentError
from sqla_queue.operations.handles import JobHandle
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns
from sqla_queue.sql.elements import Condition, key_parameters, key_types, same_row, unnest


def key_of(session: Session, c: QueueColumns, job: Any) -> Key:
    if session.autoflush:
        session.flush()
    return _key(c, job)


def selection(
    session: Session, c: QueueColumns, jobs: Any, where: Condition | None
) -> list[Condition]:
    if jobs is None and where is None:
        raise ArgumentError("Name the jobs, or pass where=. To mean all of them, pass where=true()")
    if session.autoflush:
        session.flush()
    conditions = [] if where is None else [where]
    if c.mapper.inherits:  # only the subclass's rows, and `where` may name its own columns
        ours = select(*c.keys).select_from(c.mapper).where(*conditions).correlate(None)
        conditions = [tuple_(*c.keys).in_(ours)]
    if jobs is not None:
        is_key = isinstance(jobs, tuple) and len(c.keys) > 1 and not isinstance(jobs[0], tuple)
        is_one = is_key or isinstance(jobs, str | bytes | c.mapper.class_)
        many = jobs if isinstance(jobs, Iterable) and not is_one else [jobs]
        values = key_parameters("rows", c, list(dict.fromkeys(_key(c, job) for job in many)))
        conditions.append(same_row(c, unnest("rows", key_types(c), values)))
    return conditions


def _key(c: QueueColumns, job: Any) -> Key:
    if isinstance(job, JobHandle):
        job = job.id
    elif isinstance(job, c.mapper.class_):
        job = instance_state(job).identity
    if job is None:
        raise ArgumentError("The job has no id yet, or was rolled back: flush or commit it first")
    key = job if isinstance(job, tuple) else (job,)
    if len(key) != len(c.keys):
        names = ", ".join(column.name for column in c.keys)
        raise ArgumentError(f"A row of {c.table.name} is named by ({names}), not by {job!r:.80}")
    if isinstance(c, JobColumns):
        return (_job_id(key[0]),)
    return key


def _job_id(value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():  # as it comes from a URL or a form
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or abs(value) >= 2**63:
        raise ArgumentError(f"A job's id is a 64-bit whole number, not {value!r:.80}")
    return value
