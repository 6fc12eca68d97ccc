"""Deleting the expired rows of history that no dropped partition takes with it."""

from sqlalchemy import Connection, any_, delete, func, select, text

from sqla_queue.maintenance.partitions import History
from sqla_queue.maintenance.retention import DAY, moment

BATCH_SIZE = 5_000

_IS_REFERENCED = text("""
SELECT EXISTS (
    SELECT FROM pg_constraint
    WHERE confrelid = :table
       OR confrelid IN (SELECT inhrelid FROM pg_inherits WHERE inhparent = :table)
)""")


def delete_batch(connection: Connection, history: History) -> int:
    """Delete a batch of expired rows. Unlike dropping a partition, any worker's role may do this.

    The rows of an expired partition are spared for a day, in case a role that can drop it comes by.
    """
    c = history.columns
    cutoff = history.retention.slot(history.retention.expired_before(history.now)).lower
    awaiting_drop = [each.span.lower for each in history.expired if each.span.upper > cutoff - DAY]
    cutoff = min([cutoff, *awaiting_drop])
    if cutoff <= 0:
        return 0
    is_expired = c.history.c.finished_at < moment(cutoff)
    batch = select(c.history.c.id).where(is_expired).limit(BATCH_SIZE).correlate(None)
    in_batch = c.history.c.id == any_(func.array(batch.scalar_subquery()))
    return connection.execute(delete(c.history).where(is_expired, in_batch)).rowcount


def is_referenced(connection: Connection, history: History) -> bool:
    """Does a foreign key point at history, so that a delete might reach the application's rows?"""
    return bool(connection.scalar(_IS_REFERENCED, {"table": history.table.oid}))
