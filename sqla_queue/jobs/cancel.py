"""Cancelling: a job that isn't running ends at once, and a running one when its handler returns.

Every chosen job gets `cancel_requested`. A NOTIFY makes workers look at the jobs that they run and
tell their handlers. Whichever statement ends such an attempt sees the flag, and cancels the job.
"""

from collections.abc import Sequence

from sqlalchemy import BigInteger, Connection, Update, true
from sqlalchemy.orm import Session

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import Condition, Values, one_of, update_queue
from sqla_queue.db.keys import looks_up
from sqla_queue.db.sessions import connection_for
from sqla_queue.jobs import notify
from sqla_queue.jobs.finish import finish_cancelled
from sqla_queue.schema.columns import Key, QueueColumns
from sqla_queue.status import Status


def cancel(session: Session, c: QueueColumns, where: Sequence[Condition]) -> int:
    connection = connection_for(session, c)
    count, idle = _mark(connection, c, where)
    end(connection, c, idle)
    return count


def end(connection: Connection, c: QueueColumns, keys: Sequence[Key]) -> None:
    """Finish cancelled jobs that this transaction has locked, and cancel their children."""
    cancel_children(connection, c, finish_cancelled(connection, c, keys))


def cancel_children(connection: Connection, c: QueueColumns, ids: Sequence[int]) -> None:
    """A unique child is spared, as it may also stand for the requests of others."""
    while ids and (jobs := c.as_jobs):
        given = unnest("children", {"id": BigInteger()}, {"children_id": ids})
        _, idle = _mark(connection, c, [looks_up(jobs.id, given.c.id), jobs.unique_key.is_(None)])
        ids = finish_cancelled(connection, c, idle)


def _mark(
    connection: Connection, c: QueueColumns, where: Sequence[Condition]
) -> tuple[int, list[Key]]:
    """Return how many jobs were marked, and the keys of those that are not running."""
    # Marking the jobs also locks them, so none can be claimed or requeued in the meantime.
    marked = connection.execute(_request_cancel(c, *where)).all()
    idle = [tuple(key) for *key, status in marked if status != Status.PROCESSING]
    if marked:
        notify.announce_cancellation(connection, c)
    return len(marked), idle


def _request_cancel(c: QueueColumns, *where: Condition) -> Update:
    values: Values = {c.cancel_requested: true(), **c.no_rerun}
    unfinished = one_of(c.status, ["pending", "waiting", "processing"])
    return update_queue(c, values).where(unfinished, *where).returning(*c.keys, c.status)
