"""Acting on signals: releasing waiting jobs, and passing deaths down to dependants.

Whatever could free a job leaves a signal in its own transaction. One transaction at a time takes
the signals and then looks at the jobs, so no change is missed and producers need no locks.
"""

from sqlalchemy import Connection

from sqla_queue.operations.locks import try_lock
from sqla_queue.schema.columns import JobColumns
from sqla_queue.sql import admission
from sqla_queue.sql import enqueue as enqueue_sql


def admit(connection: Connection, c: JobColumns) -> bool:
    """Work off one batch of signals, in the caller's transaction. Did it get anywhere?"""
    if not try_lock(connection, c, "admission"):
        return False
    signals = connection.execute(admission.take_signals(c)).all()
    if not signals:
        return False
    is_stuck = False
    if signals[0].any_dependencies:
        ended = {signal.job_id for signal in signals} - {None}
        is_stuck = not _settle_dependencies(connection, c, ended) and len(signals) == 1
    if keys := {signal.serial_key for signal in signals} - {None}:
        connection.execute(admission.release_serial(c), {"keys_key": list(keys)})
    return not is_stuck


def _settle_dependencies(connection: Connection, c: JobColumns, ended: set[int]) -> bool:
    new = connection.scalars(admission.new_parents(c)).all()
    if new:
        connection.execute(admission.watch(c), {"parents_id": new})
    connection.execute(admission.settle(c), {"parents_id": sorted(ended.union(new))})
    if ended:
        connection.execute(admission.forget_parents(c), {"ended_id": list(ended)})
    # More than one batch, or parents that were locked.
    left = connection.scalars(admission.new_parents(c)).all() if new else []
    if left:
        connection.execute(enqueue_sql.signal(c), {"signals_key": [None]})
    return bool(ended) or not left or left != new
