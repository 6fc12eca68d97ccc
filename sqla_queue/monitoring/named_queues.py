"""Which named queues there are, with or without jobs, and which of them have a worker."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from sqla_queue import JobQueue, WorkerRecord
from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.expressions import constant
from sqla_queue.db.sessions import connection_for
from sqla_queue.jobs.pause import ALL_QUEUES
from sqla_queue.queries.counts import Overview
from sqla_queue.queries.depths import QueueDepth
from sqla_queue.schema.columns import DEFAULT_QUEUE, columns_of

_LATEST_JOBS = 10_000


def all_depths(queue: BaseQueue, session: Session, overview: Overview) -> list[QueueDepth]:
    """The overview's depths, and an empty one for each queue that keeps up, sorted by name.

    Those are the queues that a task declares, a worker names, or one of the latest jobs was in.
    """
    names = declared_queues(queue).union(*(w.queues for w in overview.workers if w.is_alive))
    if c := columns_of(queue.model).as_jobs:
        latest = select(c.history.c.queue).order_by(c.history.c.id.desc())
        used = select(latest.limit(constant(_LATEST_JOBS)).subquery()).distinct()
        # A job that no worker has routed to its task's queue has an empty name.
        names.update(filter(None, connection_for(session, c).scalars(used)))
    empty = {name: QueueDepth(name, is_paused=ALL_QUEUES in overview.paused) for name in names}
    depths = empty | {depth.queue: depth for depth in overview.depths}
    return [depths[name] for name in sorted(depths)]


def has_worker(depth: QueueDepth, overview: Overview) -> bool:
    return any(works_queue(worker, depth.queue) for worker in overview.workers)


def declared_queues(queue: BaseQueue) -> set[str]:
    """The named queues that the application's tasks declare, or else the default one."""
    tasks = queue.tasks.values() if isinstance(queue, JobQueue) else ()
    return {task.queue for task in tasks} or {DEFAULT_QUEUE}


def works_queue(worker: WorkerRecord, name: str) -> bool:
    return worker.is_alive and (not worker.queues or name in worker.queues)
