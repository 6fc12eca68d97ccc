"""Entries in a queue's registry table, which holds small facts that all workers share.

An entry has a kind, a name and JSON data.
"""

from enum import StrEnum

from sqlalchemy import Delete, FromClause, Insert, delete, select
from sqlalchemy.dialects.postgresql import insert

from sqla_queue.db.expressions import NOW, AnySelect, Condition, constant
from sqla_queue.db.locks import delete_unlocked
from sqla_queue.schema.columns import QueueColumns


class Kind(StrEnum):
    PAUSE = "pause"
    WORKER = "worker"
    SCHEDULE = "schedule"
    RUNS = "runs"
    """The jobs of a cron task's latest ticks."""
    DISCARDED_FAILURES = "discarded_failures"
    """When the attempts failed of jobs that have since been discarded."""
    RATE = "rate"
    PROGRESS = "progress"
    GROUP = "group"
    """A consumer group of a topic."""
    REMOVED_GROUP = "removed_group"
    HISTORY_PERIOD = "history_period"
    """How long a service chose to keep history."""
    DEFAULT_HISTORY = "default_history"
    """When a service that chose no period was last seen."""
    RESULT = "result"
    """A parent's result, kept for its children."""
    TEST_CLOCK = "test_clock"
    """How far `drain()` has moved the time of schedules."""
    DEAD_HOOK = "dead_hook"
    RECEIPT = "receipt"
    """A change that the dashboard asks to have confirmed, or has made."""
    SAMPLE = "sample"
    """Earlier readings, from which monitoring works out trends."""


def entries(c: QueueColumns, kind: Kind) -> AnySelect:
    return select(c.registry).where(c.registry.c.kind == constant(kind)).order_by(c.registry.c.name)


def put(c: QueueColumns, kind: Kind, source: FromClause | None = None) -> Insert:
    """Add or replace entries. Execute with `name` and `data`, unless a `source` has the two."""
    if source is None:
        statement = insert(c.registry).values(kind=constant(kind), updated_at=NOW)
    else:
        rows = select(constant(kind), NOW, source)
        statement = insert(c.registry).from_select(["kind", "updated_at", "name", "data"], rows)
    return statement.on_conflict_do_update(
        index_elements=["kind", "name"],
        set_={name: statement.excluded[name] for name in ("data", "updated_at")},
    )


def remove_unlocked(c: QueueColumns, kind: Kind, *where: Condition) -> Delete:
    """For cleaning up, which need not wait for an entry that somebody has locked."""
    return delete_unlocked(c.registry, c.registry.c.kind == constant(kind), *where)


def remove(c: QueueColumns, kind: Kind, *where: Condition) -> Delete:
    return delete(c.registry).where(c.registry.c.kind == constant(kind), *where)
