"""Waking a job that sleeps until a message comes, or until its children have ended.

Such a job is pending, and due at its timeout. A message leaves a signal (see `signals.py`), and so
does the job as it goes to sleep. Whichever of the two commits last, its signal is read after both
have, so no lock is needed to keep them from missing each other.
"""

from collections.abc import Sequence

from sqlalchemy import (
    BigInteger,
    Connection,
    Insert,
    Update,
    and_,
    exists,
    insert,
    or_,
    select,
    true,
)

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    one_of,
    still_has_status,
    update_queue,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.db.precompiled import fetch
from sqla_queue.schema.columns import JobColumns, per_model

_SLEEPERS = unnest("sleepers", {"id": BigInteger()})


def signal(connection: Connection, c: JobColumns, ids: Sequence[int]) -> None:
    """Ask workers to check whether these jobs have what they wait for."""
    connection.execute(_signal(c), {"sleepers_id": ids})


@per_model
def _signal(c: JobColumns) -> Insert:
    return insert(c.signals).from_select(["sleeper_id"], select(_SLEEPERS.c.id))


def lock_ready(connection: Connection, c: JobColumns, ids: Sequence[int]) -> dict[int, bool]:
    """Those of these jobs that are to be woken, and whether each could be locked. Never waits."""
    return {row[0]: row[1] for row in fetch(connection, _lock_ready(c), {"sleepers_id": ids})}


@per_model
def _lock_ready(c: JobColumns) -> AnySelect:
    ready = (
        select(c.id)
        .where(looks_up(c.id, _SLEEPERS.c.id), is_ready(c))
        .offset(constant(0))
        .subquery("_ready")
    )
    job = c.table.alias("_job").c
    locked = (
        select(job.id)
        .where(looks_up(job.id, ready.c.id))
        .with_for_update(key_share=True, skip_locked=True)
        .correlate(ready)
        .lateral("_locked")
    )
    return select(ready.c.id, locked.c.id.is_not(None)).outerjoin_from(ready, locked, true())


def wake(connection: Connection, c: JobColumns, ids: Sequence[int]) -> None:
    fetch(connection, _wake(c), {"sleepers_id": ids})


@per_model
def _wake(c: JobColumns) -> Update:
    chosen = (looks_up(c.id, _SLEEPERS.c.id), *_is_not_due(c))
    return update_queue(c, {c.run_at: NOW}).where(*chosen).returning(c.id)


def is_ready(c: JobColumns) -> Condition:
    """Matches the jobs that sleep although what they wait for has come."""
    step, message, edge = c.steps.c, c.messages.c, c.dependencies.c
    # OFFSET keeps each of these a lookup for one job, whatever the statistics say.
    has_message = select(true()).where(message.job_id == step.job_id, message.name == step.name)
    has_children = select(true()).where(
        edge.child_id == step.job_id, edge.step == step.number, edge.state == constant("waiting")
    )
    has_come = or_(
        and_(step.kind == constant("wait_for"), exists(has_message.offset(constant(0)))),
        and_(one_of(step.kind, ["run", "map"]), ~exists(has_children.offset(constant(0)))),
    )
    waits = waits_of(c).where(has_come).offset(constant(0))
    return and_(*_is_not_due(c), exists(waits))


def waits_of(c: JobColumns) -> AnySelect:
    """Select the step in which the latest run of a job ended, if it ended in a wait."""
    step = c.steps.c
    is_open = and_(step.finished_at.is_(None), step.error.is_(None))
    return select(step.name).where(step.job_id == c.id, step.claimed_at == c.started_at, is_open)


def _is_not_due(c: JobColumns) -> tuple[Condition, ...]:
    return still_has_status(c, "pending"), (c.run_at > NOW).is_(true())
