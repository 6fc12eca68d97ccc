"""Discarding dead jobs.

A discarded job is deleted without going to history. An application's row stays in its table, and
only loses its queue status. Either way, its failed attempts stay in the charts.
"""

from collections.abc import Sequence

from sqlalchemy import BigInteger, cast, delete, func, null, select
from sqlalchemy.orm import Session

from sqla_queue.db import schema_check
from sqla_queue.db.chains import Chain
from sqla_queue.db.expressions import Condition, epoch, has_status, update_queue
from sqla_queue.db.keys import labelled_keys
from sqla_queue.db.sessions import connection_for
from sqla_queue.jobs import belongings, dead_hooks, failure_times
from sqla_queue.jobs.failure_times import Failures
from sqla_queue.jobs.finish import after_leaving, flow_columns
from sqla_queue.schema.columns import JobColumns, QueueColumns


def discard(session: Session, c: QueueColumns, where: Sequence[Condition]) -> int:
    connection = connection_for(session, c)
    schema_check.refuse_foreign_keys(connection, c)
    dead_hooks.enqueue_missed(connection, c, where)
    if not (jobs := c.as_jobs):
        rows = update_queue(c, {c.status: null()}).where(has_status(c, "dead"), *where)
        return connection.execute(rows).rowcount
    tally = _discard(jobs, *where).execute(connection)
    counted = (Failures(*row[1:]) for row in tally)
    if failures := [each for each in counted if each.at is not None]:
        failure_times.remember(connection, c, failures)
    return tally[0][0] if tally else 0


def _discard(c: JobColumns, *where: Condition) -> Chain:
    """Each row has the number of all jobs that were deleted, and then some of their `Failures`."""
    jobs = (
        delete(c.table)
        .where(has_status(c, "dead"), *where)
        .returning(*labelled_keys(c), *flow_columns(c), c.task, c.queue, c.errors)
        .cte("_discarded")
    )
    entries, at = failure_times.unpacked(jobs)
    count = select(func.count()).select_from(jobs).correlate(None).scalar_subquery()
    group = (jobs.c.task, c.queue_in(jobs), cast(func.floor(epoch(at)), BigInteger).label("at"))
    tally = select(count.label("jobs"), *group, func.count()).select_from(entries).group_by(*group)
    forgotten = belongings.forgetting(jobs.c.key0, belongings.tables(c))
    return Chain(tally, *after_leaving(c, jobs), *forgotten)
