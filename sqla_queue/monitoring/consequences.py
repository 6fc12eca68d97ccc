"""What to tell somebody who changes jobs, on the command line or in the dashboard."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, any_, exists, false, func, select
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.arrays import array
from sqla_queue.db.expressions import Condition, constant, has_status, one_of
from sqla_queue.db.keys import looks_up
from sqla_queue.db.sessions import connection_for
from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.job_changes import CANCEL, DISCARD, JobChange
from sqla_queue.queries.selection import selection
from sqla_queue.schema.columns import columns_of


def warning(change: JobChange, queue: BaseQueue, session: Session, ids: Sequence[Any]) -> str:
    """What changing these jobs would do to others that wait for them, if anything."""
    c = columns_of(queue.model).as_jobs
    if c is None or change not in (CANCEL, DISCARD):
        return ""
    edge = c.dependencies.c
    chosen = array("ids", BigInteger(), {"ids": [x[0] if type(x) is tuple else x for x in ids]})

    def fits(job_id: ColumnElement[int]) -> Condition:
        return exists().where(looks_up(c.id, job_id), one_of(c.status, change.usual_states))

    # Few of the jobs have children, so this starts from those and not from the jobs.
    edges = select(edge.parent_id, edge.child_id).where(
        edge.parent_id == any_(chosen), edge.state != constant("done")
    )
    parent, child = edges.offset(constant(0)).subquery("edges").c
    goes_too = child.in_(select(func.unnest(chosen))) & fits(child)
    others = select(func.count(child.distinct())).where(fits(parent), goes_too.is_(false()))
    if not (count := connection_for(session, c).execute(others).scalar_one()):
        return ""
    waits, them = "waits" if count == 1 else "wait", "this job" if len(ids) == 1 else "these jobs"
    return f"{counted(count, 'other job')} {waits} for {them}, and will never be able to run."


def still_running(change: JobChange, queue: BaseQueue, session: Session, ids: Sequence[Any]) -> int:
    """How many of the jobs that were just changed have only been told to stop."""
    if change is not CANCEL:
        return 0
    c = columns_of(queue.model)
    told = (*selection(session, c, ids, None), has_status(c, "processing"), c.cancel_requested)
    running = select(func.count()).select_from(c.table).where(*told)
    return connection_for(session, c).execute(running).scalar_one()


def report(change: JobChange, changed: int, running: int) -> str:
    ended = f"{change.past.capitalize()} {counted(changed - running, 'job')}."
    if not running:
        return ended
    runs = "It runs" if running == 1 else "Each runs"
    told = f"Told {counted(running, 'running job')} to stop. {runs} until its handler returns."
    return f"{ended} {told}" if changed > running else told
