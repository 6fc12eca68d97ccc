"""Releasing the jobs that wait for a serial key or for their parents.

Whatever could free a job inserts a signal, a row of the signals table, in its own transaction. One
transaction at a time takes the signals and then looks at the jobs, so no change is missed and
producers need no locks.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Insert,
    Text,
    any_,
    delete,
    exists,
    false,
    func,
    insert,
    select,
)

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import Condition, constant
from sqla_queue.db.locks import try_lock
from sqla_queue.internals.expressions import system_column
from sqla_queue.jobs import dependencies, serial
from sqla_queue.schema.columns import JobColumns, QueueColumns, per_model

BATCH = 2_000
# Workers of different versions run side by side and must take the same lock, so its name is fixed.
_LOCK = "admission"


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
        send(connection, c, parents, keys)


def send(
    connection: Connection, c: JobColumns, parents: Sequence[Any], serial_keys: Sequence[Any]
) -> None:
    """Ask workers to check whether the jobs that wait for these parents and keys can run."""
    connection.execute(_insert_signals(c), {"signals_id": parents, "signals_key": serial_keys})


@per_model
def _insert_signals(c: JobColumns) -> Insert:
    wanted = unnest("signals", {"id": BigInteger(), "key": Text()})
    return insert(c.signals).from_select(
        ["job_id", "serial_key"], select(wanted.c.id, wanted.c.key)
    )


def release_waiting(connection: Connection, c: JobColumns) -> bool:
    """Act on one batch of signals in the caller's transaction, and say if that made progress."""
    if not try_lock(connection, c, _LOCK):
        return False
    signals = connection.execute(_take_signals(c)).all()
    ids = {signal.job_id for signal in signals} - {None}
    keys = {signal.serial_key for signal in signals} - {None}
    if ids and signals[0].any_dependencies:
        # A job that got a new signal is still to be dealt with, so it is no progress.
        ids -= dependencies.update_children(connection, c, ids)
    if keys:
        serial.release_next(connection, c, keys)
    return bool(ids or keys)


@per_model
def _take_signals(c: JobColumns) -> Executable:
    signal = c.signals.c
    address = system_column(c.signals, "ctid")
    oldest = select(address).order_by(signal.id).limit(constant(BATCH))
    any_dependencies = exists(select(c.dependencies.c.child_id))
    return (
        delete(c.signals)
        .where(address == any_(func.array(oldest.correlate(None).scalar_subquery())))
        .returning(signal.job_id, signal.serial_key, any_dependencies.label("any_dependencies"))
    )


def has_signals(c: QueueColumns) -> Condition:
    return exists(select(c.as_jobs.signals.c.id)) if c.as_jobs else false()
