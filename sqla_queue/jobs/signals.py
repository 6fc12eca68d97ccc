"""Releasing the jobs that wait for a serial key or for their parents.

Whatever could free a job inserts a signal, a row of the signals table, in its own transaction. One
transaction at a time takes the signals and then looks at the jobs, so no change is missed and
producers need no locks.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Insert,
    Text,
    any_,
    column,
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
from sqla_queue.jobs import dependencies, serial
from sqla_queue.jobs.failure_log import log_deaths
from sqla_queue.schema.columns import JobColumns, QueueColumns, per_model
from sqla_queue.status import Status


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
        edges = {"children_id": ids, "parents_id": parents}
        connection.execute(dependencies.insert_dependencies(c), edges)
    if keys or (ids and parents):
        connection.execute(insert_signals(c), {"signals_id": parents, "signals_key": keys})


def release_waiting(connection: Connection, c: JobColumns) -> bool:
    """Work off one batch of signals, in the caller's transaction. Did it get anywhere?"""
    if not try_lock(connection, c, "admission"):
        return False
    signals = connection.execute(_take_signals(c)).all()
    ids = {signal.job_id for signal in signals} - {None}
    keys = {signal.serial_key for signal in signals} - {None}
    if ids and signals[0].any_dependencies:
        parameters = {"signalled_id": sorted(ids)}
        connection.execute(dependencies.watch(c), parameters)
        again = connection.execute(dependencies.update_children(c), parameters).all()
        log_deaths(connection, c, {(job_id,): Status.DEAD for job_id, died in again if died})
        # Parents that were locked come back as signals.
        ids -= {job_id for job_id, _ in again}
    if keys:
        connection.execute(serial.release_next(c), {"keys_key": list(keys)})
    return bool(ids or keys)


BATCH = 2_000


def has_signals(c: QueueColumns) -> Condition:
    return exists(select(c.signals.c.id)) if isinstance(c, JobColumns) else false()


@per_model
def _take_signals(c: JobColumns) -> Executable:
    signal = c.signals.c
    address = column("ctid", Text, _selectable=c.signals)
    oldest = select(address).order_by(signal.id).limit(constant(BATCH))
    any_dependencies = exists(select(c.dependencies.c.child_id))
    return (
        delete(c.signals)
        .where(address == any_(func.array(oldest.correlate(None).scalar_subquery())))
        .returning(signal.job_id, signal.serial_key, any_dependencies.label("any_dependencies"))
    )


@per_model
def insert_signals(c: JobColumns) -> Insert:
    """Ask for a look at each of some parents and serial keys."""
    wanted = unnest("signals", {"id": BigInteger(), "key": Text()})
    return insert(c.signals).from_select(
        ["job_id", "serial_key"], select(wanted.c.id, wanted.c.key)
    )
