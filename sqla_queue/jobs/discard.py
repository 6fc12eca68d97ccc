"""Discarding dead jobs.

A discarded job is deleted without going to history. An application's row stays in its table, and
only loses its queue status.
"""

from collections.abc import Sequence

from sqlalchemy import delete, func, null, select
from sqlalchemy.orm import Session

from sqla_queue.db import schema_check
from sqla_queue.db.expressions import AnySelect, Condition, has_status, update_queue
from sqla_queue.db.keys import labelled_keys
from sqla_queue.db.sessions import connection_for
from sqla_queue.jobs import dead_hooks
from sqla_queue.jobs.finish import after_leaving, flow_columns
from sqla_queue.schema.columns import QueueColumns


def discard(session: Session, c: QueueColumns, where: Sequence[Condition]) -> int:
    connection = connection_for(session, c)
    schema_check.refuse_foreign_keys(connection, c)
    dead_hooks.enqueue_missed(connection, c, where)
    count: int = connection.execute(_discard(c, *where)).scalar_one()
    return count


def _discard(c: QueueColumns, *where: Condition) -> AnySelect:
    if not (job_columns := c.as_jobs):
        rows = update_queue(c, {c.status: null()}).where(has_status(c, "dead"), *where)
        return select(func.count()).select_from(rows.returning(*c.keys).cte("_discarded"))
    jobs = (
        delete(c.table)
        .where(has_status(c, "dead"), *where)
        .returning(*labelled_keys(c), *flow_columns(job_columns))
        .cte("_discarded")
    )
    return select(func.count()).select_from(jobs).add_cte(*after_leaving(job_columns, jobs))
