"""Signals: requests to check whether the jobs that wait for a serial key or a parent can run.

Whatever could free a job inserts a signal, a row of the signals table, in its own transaction. So
no change is missed, and producers need no locks. `release.py` acts on signals.

A signal names a job whose children may have news, a serial key, or both. If a job has joined the
key's line, its id is no lower than the one named.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Connection,
    Insert,
    Text,
    bindparam,
    exists,
    false,
    insert,
    or_,
    select,
)

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import Condition
from sqla_queue.db.savepoints import savepoint
from sqla_queue.jobs import dependencies
from sqla_queue.jobs.refusals import RefusedRows
from sqla_queue.jobs.release import release_batch
from sqla_queue.jobs.signal_reader import Position, unread
from sqla_queue.schema.columns import JobColumns, QueueColumns, per_model


def hold_back(
    connection: Connection,
    c: JobColumns,
    ids: Sequence[int],
    parents: Sequence[int],
    serial_keys: Iterable[str],
) -> None:
    """Record what new waiting jobs wait for, and signal workers to look at them."""
    keys = list(serial_keys)
    if ids and parents:
        dependencies.add(connection, c, ids, parents)
    if keys or (ids and parents):
        jobs = [*[min(ids, default=None)] * len(keys), *parents]
        connection.execute(_insert(c), {"signals_id": jobs, "signals_key": keys})


def send(
    connection: Connection, c: JobColumns, parents: Sequence[Any], serial_keys: Sequence[Any]
) -> None:
    """Ask workers to check whether the jobs that wait for these parents and keys can run."""
    jobs = [*[None] * len(serial_keys), *parents]
    connection.execute(_insert(c), {"signals_id": jobs, "signals_key": serial_keys})


@per_model
def _insert(c: JobColumns) -> Insert:
    wanted = unnest("signals", {"id": BigInteger(), "key": Text()})
    return insert(c.signals).from_select(
        ["job_id", "serial_key"], select(wanted.c.id, wanted.c.key)
    )


def has_signals(c: QueueColumns) -> Condition:
    """Whether any signal waits. A worker gives it the parameters of its `Releaser`."""
    if not (jobs := c.as_jobs):
        return false()
    return or_(bindparam("look_anyway", False, Boolean), exists(unread(jobs, 1)))


def release_waiting(
    connection: Connection, c: JobColumns, refused: RefusedRows | None = None
) -> bool:
    """Act on signals in the caller's transaction until a batch makes progress. Say if one did."""
    position, refusals = Position(), (refused or RefusedRows(c)).release
    while True:
        batch = release_batch(partial(savepoint, connection), c, position, refusals)
        if batch.has_progressed or not batch.is_full:
            return batch.has_progressed
        position = batch.position
