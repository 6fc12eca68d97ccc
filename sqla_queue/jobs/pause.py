"""Pausing a named queue, or all of them.

A pause is an entry in the registry table. Every claim checks for it in SQL, so it holds for all
workers as soon as it commits. Running jobs carry on, and new ones can still be enqueued.
"""

from sqlalchemy import ColumnElement, Text, cast, func, select
from sqlalchemy.dialects.postgresql import array
from sqlalchemy.orm import Session

from sqla_queue import options as check
from sqla_queue.db import registry
from sqla_queue.db.expressions import Condition, constant
from sqla_queue.db.registry import Kind
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs import notify
from sqla_queue.schema.columns import DEFAULT_QUEUE, QueueColumns

ALL_QUEUES = "*"


def pause(session: Session, c: QueueColumns, queue: str | None) -> None:
    entry = {"name": ALL_QUEUES if queue is None else _name(c, queue), "data": None}
    connection_for(session, c).execute(registry.put(c, registry.Kind.PAUSE), entry)


def resume(session: Session, c: QueueColumns, queue: str | None) -> None:
    """Lifting the pause of all leaves those of single queues, which had reasons of their own."""
    if ALL_QUEUES in paused(session, c):
        if queue not in (None, ALL_QUEUES):
            raise ArgumentError(f"All queues are paused, not just {queue!r}: resume them all")
        queue = ALL_QUEUES
    name = queue if queue is None or queue == ALL_QUEUES else _name(c, queue)
    where = [] if name is None else [c.registry.c.name == name]
    connection_for(session, c).execute(registry.remove(c, registry.Kind.PAUSE, *where))
    notify.announce(session, c)


def paused(session: Session, c: QueueColumns) -> list[str]:
    entries = connection_for(session, c).execute(registry.entries(c, registry.Kind.PAUSE))
    return [entry.name for entry in entries]


def is_paused(c: QueueColumns, queue: ColumnElement[str]) -> Condition:
    """The pauses are read once for a statement, however many lanes it asks about."""
    entry = c.registry.c
    names = select(entry.name).where(entry.kind == constant(Kind.PAUSE)).correlate(None)
    wanted = array([cast(queue, Text), constant(ALL_QUEUES)])
    return func.array(names.scalar_subquery()).op("&&", is_comparison=True)(wanted)


def _name(c: QueueColumns, queue: str) -> str:
    if queue != DEFAULT_QUEUE and c.as_jobs is None:
        raise ArgumentError(f"{c.table.name} has no named queues: leave the name out")
    return check.name(queue, "queue")
