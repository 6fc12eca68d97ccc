"""A flow: all the jobs that are joined to one by waiting for each other.

A job's dependencies are deleted when it finishes. A flow therefore has its unfinished and dead
jobs, and the jobs that those wait for.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import (
    CTE,
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    any_,
    cast,
    false,
    func,
    literal,
    select,
    true,
    union_all,
)

from sqla_queue.db.arrays import array, unnest
from sqla_queue.db.expressions import AnySelect, Condition, constant
from sqla_queue.db.keys import looks_up
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.passwords import SPARE_LENGTH, masked_start
from sqla_queue.schema.columns import JobColumns
from sqla_queue.status import Status

_LONGEST_ERROR = 300
_URGENCY = (Status.DEAD, None, Status.CANCELLED, Status.PROCESSING, Status.PENDING, Status.WAITING)


@dataclass(frozen=True)
class RelatedJob:
    id: int
    task: str | None = None
    status: Status | None = None
    """`None` for a job that was discarded or has left history."""
    last_error: str | None = None
    """The start of it, without passwords."""
    run_at: datetime | None = None
    started_at: datetime | None = None


@dataclass(frozen=True)
class Flow:
    stages: list[list[RelatedJob]] = field(default_factory=list)
    """Each job is one stage after the last of its parents. Within a stage, dead jobs are first."""
    parents: dict[int, list[int]] = field(default_factory=dict)
    """For each job that has parents, their ids."""
    has_more: bool = False
    """The flow has more jobs than the limit. These are the nearest."""


def flow(connection: Connection, c: JobColumns, job_id: int, limit: int) -> Flow:
    edge = c.dependencies.c
    with steered(connection, FRESH_PLANS):
        nearest = select(_walk(c, job_id, parents_of).c.id).limit(limit + 1)
        found = connection.scalars(nearest).all()
        ids = list(dict.fromkeys(found))[:limit]
        edges = select(edge.child_id, func.array_agg(edge.parent_id)).group_by(edge.child_id)
        # `IS true` makes this a lookup in a hash table, not an index descent for each pair.
        known = select(unnest("known", {"id": BigInteger()}, {"known_id": ids}).c.id)
        among = _is_among(edge.child_id, ids), edge.parent_id.in_(known).is_(true())
        parents = {row[0]: list(row[1]) for row in connection.execute(edges.where(*among))}
        jobs = related_jobs(connection, c, ids)
    depths: dict[int, int] = {}
    for each in sorted(ids):  # a job is enqueued after its parents
        depths[each] = max(
            (depths.get(parent, 0) + 1 for parent in parents.get(each, ())), default=0
        )
    stages: defaultdict[int, list[RelatedJob]] = defaultdict(list)
    for job in jobs:
        stages[depths[job.id]].append(job)
    return Flow([stages[depth] for depth in sorted(stages)], parents, len(found) > limit)


def is_in_flow(c: JobColumns, column: Column[int], job_id: int) -> Condition:
    walk = _walk(c, job_id, _any_parents_of)
    members = select(walk.c.id).where(*([~walk.c.is_done] if column.table is c.table else []))
    return column == any_(func.array(members.scalar_subquery()))


def related_jobs(connection: Connection, c: JobColumns, ids: Sequence[int]) -> list[RelatedJob]:
    """These jobs, with the ones that hold others up first, and the done ones last."""
    found: dict[int, RelatedJob] = {}
    # History is read second, so a job that finishes between the two reads is still found.
    for table in (c.table, c.history):
        error = func.left(table.c.last_error, constant(_LONGEST_ERROR + SPARE_LENGTH))
        missing = _is_among(table.c.id, [each for each in ids if each not in found])
        facts = (table.c.task, table.c.status, error, table.c.run_at, table.c.started_at)
        rows: AnySelect = select(table.c.id, *facts).where(missing)
        for job_id, task, status, text, run_at, started_at in connection.execute(rows):
            last_error = text and masked_start(text, _LONGEST_ERROR)
            found[job_id] = RelatedJob(job_id, task, Status(status), last_error, run_at, started_at)
    jobs = (found.get(each) or RelatedJob(each) for each in ids)
    return sorted(jobs, key=lambda job: ((*_URGENCY, Status.DONE).index(job.status), job.id))


def parents_of(c: JobColumns, job_id: ColumnElement[int]) -> AnySelect:
    """Those that it has died of are first, so that a limit never leaves them out."""
    state = c.dependencies.c.state
    return _any_parents_of(c, job_id).order_by(
        state == constant("done"), state == constant("waiting")
    )


def _any_parents_of(c: JobColumns, job_id: ColumnElement[int]) -> AnySelect:
    edge = c.dependencies.c
    return select(edge.parent_id.label("id")).where(looks_up(edge.child_id, job_id))


def children_of(c: JobColumns, job_id: ColumnElement[int]) -> AnySelect:
    edge = c.dependencies.c
    return select(edge.child_id.label("id")).where(looks_up(edge.parent_id, job_id))


def _walk(c: JobColumns, job_id: int, parents: Callable[..., AnySelect]) -> CTE:
    """The members, nearest first. PostgreSQL walks no further than it is asked for rows.

    Most of a large flow is done, and those jobs have no parents left to look up.
    """
    first = cast(literal(job_id, BigInteger), BigInteger)
    walk = select(first.label("id"), false().label("is_done")).cte(recursive=True, nesting=True)
    is_done = (c.dependencies.c.state == constant("done")).label("is_done")
    ways = (
        parents(c, walk.c.id).add_columns(is_done).where(~walk.c.is_done),
        children_of(c, walk.c.id).add_columns(false()),
    )
    neighbours = union_all(*(each.correlate(walk) for each in ways)).lateral("neighbours")
    return walk.union(select(neighbours).join_from(walk, neighbours, true()))


def _is_among(column: ColumnElement[int], ids: Sequence[int]) -> Condition:
    return column == any_(array("among", BigInteger(), {"among": ids}))
