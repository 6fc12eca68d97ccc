"""The INSERT of jobs that each have their own values. `bulk.py` has one for many alike."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, Insert, bindparam, select, text
from sqlalchemy.dialects.postgresql import insert

from sqla_queue.db.citus import is_citus
from sqla_queue.db.expressions import from_now, json_text
from sqla_queue.jobs import notify
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.schema.indexes import HOLDS_UNIQUE_KEY

DELAY = "delay_seconds"
"""Among a job's values, the seconds from now at which it is due."""
PAYLOAD = "payload_json"
"""Among a job's values, its arguments as JSON text."""
DUE = from_now(bindparam(DELAY, type_=Double))

JobValues = tuple[JobHandle, dict[str, Any]]


def insert_plain(
    connection: Connection, c: JobColumns, rows: list[JobValues], *, notifies: bool = False
) -> None:
    handles, values = zip(*rows, strict=True)
    is_delayed = DELAY in values[0]
    if notifies and is_citus(connection):  # the INSERT may run on a node, where nobody listens
        notifies = False
        connection.execute(select(*notifying(c, True)))
    statement = insert_jobs(c, delayed=is_delayed, unique=False, notifies=notifies)
    for handle, inserted in zip(handles, connection.execute(statement, values).all(), strict=True):
        handle.id = inserted[0]


@per_model
def insert_jobs(c: JobColumns, *, delayed: bool, unique: bool, notifies: bool = False) -> Insert:
    """Execute with `PAYLOAD` and the values of any other columns, for one job or many."""
    statement = insert(c.table).values(payload=json_text(PAYLOAD))
    if delayed:
        statement = statement.values(run_at=DUE)
    if not unique:
        return statement.returning(c.id, *notifying(c, notifies), sort_by_parameter_order=True)
    return statement.on_conflict_do_nothing(
        index_elements=[c.task, c.unique_key], index_where=text(HOLDS_UNIQUE_KEY)
    ).returning(c.task, c.unique_key, c.id)


def notifying(c: JobColumns, notifies: bool) -> list[ColumnElement[Any]]:
    """A column that makes an INSERT wake the workers too, which saves a round trip."""
    return [notify.sending(c, notify.NEW_WORK)] if notifies else []
