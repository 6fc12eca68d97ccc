"""Cancelling: a job that isn't running ends at once, and a running one when its handler returns."""

from collections.abc import Sequence

from sqlalchemy import (
    Connection,
    Update,
    false,
    true,
)
from sqlalchemy.orm import Session

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect, Condition, Values, constant, one_of, update_queue
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.db.sessions import connection_for
from sqla_queue.jobs import notify
from sqla_queue.jobs.finish import Finish, count_lost
from sqla_queue.schema.columns import Key, QueueColumns, RowColumns, per_model
from sqla_queue.status import Status


def finish_cancelled(connection: Connection, c: QueueColumns, keys: Sequence[Key]) -> None:
    """Finish rows that this transaction has locked, and that nobody runs, as cancelled."""
    if keys:
        finished = connection.execute(_finish_cancelled(c), key_parameters("rows", c, keys)).all()
        count_lost(connection, c, keys, len(finished))


@per_model
def _finish_cancelled(c: QueueColumns) -> AnySelect:
    cancelled = _cancelling(c, same_row(c, unnest("rows", key_types(c))))
    return cancelled.select(cancelled.rows.c.outcome)


def cancel(session: Session, c: QueueColumns, where: Sequence[Condition]) -> int:
    connection = connection_for(session, c)
    # Marking them all first locks them, so none slips through while it changes state.
    marked = connection.execute(_request_cancel(c, *where)).all()
    idle = [tuple(row[:-1]) for row in marked if row[-1] != Status.PROCESSING]
    finish_cancelled(connection, c, idle)
    if marked:
        notify.announce_cancellation(connection, c)
    return len(marked)


def _cancelling(c: QueueColumns, *where: Condition) -> Finish:
    return Finish(c, where, constant("cancelled"), c.result)


def _request_cancel(c: QueueColumns, *where: Condition) -> Update:
    values: Values = {c.cancel_requested: true()}
    if isinstance(c, RowColumns):
        values[c.again] = false()
    unfinished = one_of(c.status, ["pending", "waiting", "processing"])
    return update_queue(c, values).where(unfinished, *where).returning(*c.keys, c.status)
