"""Checking what was enqueued."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy.orm import Session

from sqla_queue.codec import jsonb
from sqla_queue.db.expressions import one_of
from sqla_queue.db.sessions import SessionFunction, connection_for
from sqla_queue.errors import ArgumentError
from sqla_queue.queries.records import JobRecord, record_of
from sqla_queue.queries.stored_json import whole_rows
from sqla_queue.task import Enqueueable

_MOST_SHOWN = 10


@SessionFunction
def enqueued(
    session: Session, task: Enqueueable[...], /, *args: Any, **kwargs: Any
) -> list[JobRecord]:
    """The task's jobs that have yet to run and have at least these arguments, oldest first."""
    if not isinstance(task, Enqueueable):
        raise ArgumentError(f"Expected a function decorated with @jobs.task, not {task!r:.80}")
    session.flush()
    c = task._template.columns
    call, task = task._bind(args, kwargs) if args or kwargs else {}, task._resolved()
    wanted = task._handler.codec.as_decoded(call)
    is_its_job = c.task.in_([task.name, *task._handler.aliases])
    unstarted = whole_rows(c, c.table).where(is_its_job, one_of(c.status, ["pending", "waiting"]))
    rows = connection_for(session, c).execute(unstarted.order_by(c.id)).mappings()
    return [record_of(c, row) for row in rows if _has(task, row["payload"], wanted)]


@SessionFunction
def assert_enqueued(
    session: Session, task: Enqueueable[...], /, *args: Any, **kwargs: Any
) -> JobRecord:
    """Assert that `enqueued()` finds a job, and return the oldest."""
    __tracebackhide__ = True
    if found := enqueued(session, task, *args, **kwargs):
        return found[0]
    raise AssertionError(
        f"No job of {task.name} is enqueued with {task._bind(args, kwargs)}. "
        f"Its jobs: {_listed(enqueued(session, task))}"
    )


@SessionFunction
def assert_not_enqueued(
    session: Session, task: Enqueueable[...], /, *args: Any, **kwargs: Any
) -> None:
    """Assert that `enqueued()` finds no job."""
    __tracebackhide__ = True
    if found := enqueued(session, task, *args, **kwargs):
        raise AssertionError(f"Jobs of {task.name} are enqueued: {_listed(found)}")


def _has(task: Enqueueable[...], payload: object, wanted: Mapping[str, object]) -> bool:
    arguments = task._handler.codec.decode(jsonb.encoder.encode(payload))
    return all(name in arguments and arguments[name] == value for name, value in wanted.items())


def _listed(jobs: list[JobRecord]) -> str:
    shown = ", ".join(str(job.payload) for job in jobs[:_MOST_SHOWN])
    return (shown + ", ..." if len(jobs) > _MOST_SHOWN else shown) or "none"
