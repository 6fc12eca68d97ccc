"""The jobs that a job waits for, and those that wait for it."""

from dataclasses import dataclass, field

from sqlalchemy import BigInteger, Connection, literal

from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.queries.flows import RelatedJob, children_of, parents_of, related_jobs
from sqla_queue.schema.columns import Key, QueueColumns

_COMPARED = 2_000
"""So many jobs on each side are looked at, to choose the ones to list."""


@dataclass(frozen=True)
class Dependencies:
    """A job's parents and children, dead ones first. They are deleted when it finishes."""

    parents: list[RelatedJob] = field(default_factory=list)
    children: list[RelatedJob] = field(default_factory=list)
    has_more: bool = False
    """Whether either list was cut off at the limit."""


def dependencies(connection: Connection, c: QueueColumns, key: Key, limit: int) -> Dependencies:
    if not (jobs := c.as_jobs):
        return Dependencies()
    job_id, most = literal(key[0], BigInteger), max(limit + 1, _COMPARED)
    with steered(connection, FRESH_PLANS):
        parents, children = (
            related_jobs(connection, jobs, connection.scalars(side(jobs, job_id).limit(most)).all())
            for side in (parents_of, children_of)
        )
    return Dependencies(parents[:limit], children[:limit], max(len(parents), len(children)) > limit)
