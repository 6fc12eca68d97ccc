"""Putting an application's own row in its queue.

The request waits in the session's buffer. Once a flush has saved the row, an UPDATE makes it
pending and resets its queue columns, and the instance is given their new values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any, TypedDict

from sqlalchemy import Update, bindparam, case, false, func, null
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.attributes import instance_state, set_committed_value

from sqla_queue import options as check
from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import NOW, Values, constant, update_queue
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.durations import Duration
from sqla_queue.jobs import buffer
from sqla_queue.jobs.headers import headers_for, row_enqueue_hooks
from sqla_queue.jobs.insert import DELAY, DUE
from sqla_queue.jobs.notify import announcement_of
from sqla_queue.schema.checks import within_range
from sqla_queue.schema.columns import DEFAULT_QUEUE, QueueColumns, columns_of, per_model
from sqla_queue.schema.mixins import QueueMixin


class RowOptions(TypedDict, total=False):
    priority: int
    delay: Duration | None
    run_at: datetime | None
    max_attempts: int | None


def add_row(session: Session, row: QueueMixin, options: RowOptions) -> None:
    """Add the row to the session, and put its enqueueing in the session's buffer."""
    check.known(options, RowOptions, "enqueue")
    c = columns_of(type(row))
    cap, run_at = options.get("max_attempts"), options.get("run_at")
    parameters = {
        "new_priority": check.priority(options.get("priority", 0)),
        "new_max_attempts": None if cap is None else check.count(cap, "max_attempts"),
        DELAY: check.delay(options.get("delay"), run_at) or 0.0,
        "new_run_at": run_at and within_range(run_at),
        "new_headers": headers_for(row_enqueue_hooks(c), type(row).__name__, DEFAULT_QUEUE),
    }
    session.add(row)
    buffer.add(session, NewRow(c, row, parameters))


@dataclass(eq=False, slots=True)
class NewRow:
    columns: QueueColumns
    row: object
    parameters: dict[str, Any]
    ready_for = None

    @property
    def writer(self) -> Any:
        return _write_buffered

    @property
    def rows(self) -> list[InstanceState[Any]]:
        return [instance_state(self.row)]


def _write_buffered(session: Session, connect: buffer.Connect, entries: Sequence[NewRow]) -> None:
    for (c, parameters), alike in groupby(entries, lambda new: (new.columns, new.parameters)):
        states = (instance_state(new.row) for new in alike)
        # A row that was expunged or deleted since it was enqueued is not saved, so it is skipped.
        saved = [state for state in states if state.persistent]
        connection = connect(c.mapper)
        keys = key_parameters("rows", c, [state.identity or () for state in saved])
        for row in connection.execute(_enqueue_rows(c), keys | parameters).mappings():
            instance = saved[row["position"] - 1].object
            for name in row.keys() - {"position"}:
                set_committed_value(instance, name, row[name])
        announcement_of(session, connection, c).send()


@per_model
def _enqueue_rows(c: QueueColumns) -> Update:
    """Queue the given rows. One that is running keeps its claim, and runs again afterwards."""
    assert c.again is not None
    rows, is_running = unnest("rows", key_types(c)), c.status == constant("processing")
    values: Values = {
        c.priority: bindparam("new_priority", type_=c.priority.type),
        c.max_attempts: bindparam("new_max_attempts", type_=c.max_attempts.type),
        c.headers: bindparam("new_headers", type_=c.headers.type),
        c.run_at: func.coalesce(bindparam("new_run_at", type_=c.run_at.type), as_subquery(DUE)),
        c.enqueued_at: NOW,
        c.again: func.coalesce(is_running, false()),
    }
    cleared = (c.started_at, c.finished_at, c.result, c.last_error, c.errors, c.progress)
    afresh: Values = {c.status: constant("pending"), c.attempts: constant(0)}
    afresh |= dict.fromkeys(cleared, null()) | {c.lease_lapsed: false()}
    values |= {column: case((is_running, column), else_=new) for column, new in afresh.items()}
    return update_queue(c, values).where(same_row(c, rows)).returning(rows.c.position, *values)
