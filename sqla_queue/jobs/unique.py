"""Unique jobs: while a job waits under a key, another of that task and key is a duplicate.

A partial unique index, in `schema/indexes.py`, covers the jobs that have not started, or with
`unique_until="finished"` those that have not ended. The INSERT skips duplicates with ON CONFLICT DO
NOTHING, and their handles get the id of the existing job. A duplicate that is more urgent than that
job brings it forward. `debounce.py` shares the keys, and lets a duplicate replace the arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    DateTime,
    Double,
    Executable,
    Integer,
    Text,
    Update,
    bindparam,
    false,
    func,
    null,
    or_,
    select,
    text,
    true,
)
from sqlalchemy.exc import DBAPIError

from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    from_now,
    update_queue,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.db.savepoints import savepoint
from sqla_queue.db.sqlstate import is_conflict
from sqla_queue.jobs import expiry
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.insert import DELAY, JobValues, Shape, execute, insert_jobs, insert_plain
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.schema.indexes import HOLDS_UNIQUE_KEY

TaskKey = tuple[str, str]
Requests = dict[TaskKey, dict[str, Any]]
"""For each task and key, the values of the one job that is asked for."""
Found = dict[TaskKey, tuple[int, bool]]
"""For each task and key, the id of the job that has it, and whether that job is new."""

_WANTED = unnest(
    "wanted",
    {
        "task": Text(),
        "unique_key": Text(),
        "priority": Integer(),
        "run_at": DateTime(timezone=True),
        DELAY: Double(),
    },
)


def insert_unless_duplicate(connection: Connection, c: JobColumns, rows: list[JobValues]) -> None:
    """The `rows` name the same columns."""
    insert_by_key(connection, c, rows, _most_urgent, _insert_or_find)


def insert_by_key(
    connection: Connection,
    c: JobColumns,
    rows: list[JobValues],
    merge: Callable[[Sequence[dict[str, Any]]], dict[str, Any]],
    write: Callable[[Connection, JobColumns, Requests], Found],
) -> None:
    """`merge` the rows of each key into one request, `write` those, and fill in the handles.

    A request for which `write` finds no job is inserted without its key.
    """
    by_key: dict[TaskKey, list[JobValues]] = {}
    for row in rows:
        by_key.setdefault((row[1]["task"], row[1]["unique_key"]), []).append(row)
    # Writing keys in sorted order keeps two transactions from deadlocking. Serial jobs are the
    # exception, since they run in the order of their ids.
    keys = list(by_key) if "serial_key" in rows[0][1] else sorted(by_key)
    requests = {key: merge([values for _, values in by_key[key]]) for key in keys}
    try:
        with savepoint(connection):
            found = write(connection, c, requests)
    except DBAPIError as error:
        if not is_conflict(error):
            raise
        # The write deadlocked, or met a duplicate that this transaction's snapshot cannot see.
        # Running a job twice is better than failing the application's transaction.
        found = {}
    if keyless := {key: JobHandle(key[0]) for key in keys if key not in found}:
        plain = [(job, requests[key] | {"unique_key": None}) for key, job in keyless.items()]
        insert_plain(connection, c, plain)
        found |= {key: (job.id, True) for key, job in keyless.items() if job.id is not None}
    for key, (job_id, is_new) in found.items():
        for index, (handle, _) in enumerate(by_key[key]):
            handle.id, handle.duplicate = job_id, index > 0 or not is_new


def _most_urgent(requests: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first request, with the earliest time, highest priority and latest expiry of all."""
    first = requests[0]
    if len(requests) == 1:
        return first
    choices = {DELAY: min, "run_at": min, "priority": max, "enqueued_at": max}
    return first | {
        name: choose(each[name] for each in requests)
        for name, choose in choices.items()
        if name in first
    }


def _insert_or_find(connection: Connection, c: JobColumns, requests: Requests) -> Found:
    found: Found = {}
    left, outdone = list(requests.values()), []
    # The job that has a key may start, and so free it, between our INSERT and our search for that
    # job. The INSERT is then tried again.
    while left:
        for task, key, job_id in execute(connection, c, left, partial(_insert_new, c)):
            found[task, key] = job_id, True
        for started in (False, True):
            if left := [values for key, values in requests.items() if key not in found]:
                existing = connection.execute(_jobs_with_keys(c, started=started), _wanted(left))
                for task, key, job_id, is_outdone, is_late in existing:
                    if is_late:  # it will never run, so the request needs a job of its own
                        connection.execute(_give_up_key(c), {"late_id": job_id})
                        continue
                    found[task, key] = job_id, False
                    if is_outdone:
                        outdone.append(requests[task, key])
        left = [values for key, values in requests.items() if key not in found]
    if outdone:
        connection.execute(_bring_forward(c), _wanted(outdone))
    return found


@per_model
def _insert_new(c: JobColumns, shape: Shape) -> Executable:
    skipping = insert_jobs(c, shape).on_conflict_do_nothing(
        index_elements=[c.task, c.unique_key], index_where=text(HOLDS_UNIQUE_KEY)
    )
    return skipping.returning(c.task, c.unique_key, c.id)


def _wanted(requests: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The parameters of `_WANTED`."""
    names = [name for name in _WANTED.c.keys() if name != "position"]  # noqa: SIM118
    return {f"wanted_{name}": [each.get(name) for each in requests] for name in names}


@per_model
def _jobs_with_keys(c: JobColumns, *, started: bool) -> AnySelect:
    """The jobs that hold the given unique keys, and whether their duplicates are more urgent.

    Those that have not started are locked against claims until this transaction ends, so that
    they see what it wrote. The lock is shared: other duplicates don't wait for it.
    """
    is_outdone = false() if started else _is_outdone(c)
    flags = (is_outdone.label("is_outdone"), expiry.is_late(c, {}).label("is_late"))
    job = select(c.task, c.unique_key, c.id, *flags).where(
        c.task == _WANTED.c.task, c.unique_key == _WANTED.c.unique_key
    )
    if started:
        job = job.where(c.unique_until_finished, c.started_at.is_not(None))
    else:
        job = job.where(c.started_at.is_(None)).with_for_update(read=True, key_share=True)
    found = job.limit(constant(1)).lateral("_existing")
    return select(found).select_from(_WANTED.join(found, true()))


@per_model
def _give_up_key(c: JobColumns) -> Update:
    return update_queue(c, {c.unique_key: null()}).where(c.id == bindparam("late_id"))


@per_model
def _bring_forward(c: JobColumns) -> Update:
    """Give waiting jobs the time and the priority of their duplicates, where those are better."""
    # In another lane a job goes to the back, where its duplicate would have stood.
    due = func.greatest(func.least(c.run_at, _wanted_time()), NOW)
    values = {c.run_at: due, c.priority: func.greatest(c.priority, _wanted_priority())}
    return update_queue(c, values).where(
        looks_up(c.task, _WANTED.c.task),
        looks_up(c.unique_key, _WANTED.c.unique_key),
        c.unique_key.is_not(None),
        c.started_at.is_(None),
        _is_outdone(c),
    )


def _is_outdone(c: JobColumns) -> Condition:
    return or_(c.run_at > _wanted_time(), c.priority < _wanted_priority())


def _wanted_time() -> ColumnElement[Any]:
    return func.greatest(_WANTED.c.run_at, as_subquery(from_now(_WANTED.c[DELAY])), NOW)


def _wanted_priority() -> ColumnElement[Any]:
    return func.coalesce(_WANTED.c.priority, constant(0))
