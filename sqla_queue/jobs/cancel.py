"""Cancelling: a job that isn't running ends at once, and a running one when its handler returns.

Every chosen job gets `cancel_requested`. A NOTIFY makes workers look at the jobs that they run and
tell their handlers. Whichever statement ends such an attempt sees the flag, and cancels the job.
"""

from collections.abc import Sequence

from sqlalchemy import Update, true
from sqlalchemy.orm import Session

from sqla_queue.db.expressions import Condition, Values, one_of, update_queue
from sqla_queue.db.sessions import connection_for
from sqla_queue.jobs import notify
from sqla_queue.jobs.finish import finish_cancelled
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.status import Status


def cancel(session: Session, c: QueueColumns, where: Sequence[Condition]) -> int:
    connection = connection_for(session, c)
    # Marking the jobs also locks them, so none can be claimed or requeued before it is finished
    # here.
    marked = connection.execute(_request_cancel(c, *where)).all()
    idle = [tuple(key) for *key, status in marked if status != Status.PROCESSING]
    finish_cancelled(connection, c, idle)
    if marked:
        notify.announce_cancellation(connection, c)
    return len(marked)


def _request_cancel(c: QueueColumns, *where: Condition) -> Update:
    values: Values = {c.cancel_requested: true(), **c.no_rerun}
    unfinished = one_of(c.status, ["pending", "waiting", "processing"])
    return update_queue(c, values).where(unfinished, *where).returning(*c.keys, c.status)
