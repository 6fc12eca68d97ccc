"""What to tell somebody who changes jobs, on the command line or in the dashboard."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.expressions import constant, has_status, one_of
from sqla_queue.db.keys import looks_up
from sqla_queue.db.sessions import connection_for
from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.states import CANCEL, DISCARD, JobChange
from sqla_queue.queries.selection import selection
from sqla_queue.schema.columns import columns_of


def warning(change: JobChange, queue: BaseQueue, session: Session, ids: Sequence[Any]) -> str:
    """What changing these jobs would do to others that wait for them, if anything."""
    c = columns_of(queue.model).as_jobs
    if c is None or change not in (CANCEL, DISCARD):
        return ""
    edge, fits = c.dependencies.c, one_of(c.status, list(change.usual_states))
    parents = select(c.id).where(fits, *selection(session, c, ids, None)).cte("parents")
    children = select(edge.child_id).where(
        looks_up(edge.parent_id, parents.c.id), edge.state != constant("done")
    )
    others = select(func.count()).select_from(children.except_(select(parents)).subquery())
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
