"""Which named queues there are, with or without jobs, and which of them have a worker."""

from collections.abc import Iterable
from dataclasses import replace

from sqlalchemy import select, true
from sqlalchemy.orm import Session

from sqla_queue import JobQueue, WorkerRecord
from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.expressions import NOW, AnySelect, constant
from sqla_queue.db.sessions import connection_for
from sqla_queue.db.settings import CLAIM_PLANS, steered
from sqla_queue.jobs.lanes import in_lane, lane_heads
from sqla_queue.jobs.pause import ALL_QUEUES
from sqla_queue.queries.counts import Overview
from sqla_queue.queries.depths import MOST_LANES, QueueDepth
from sqla_queue.schema.columns import DEFAULT_QUEUE, JobColumns, columns_of, per_model

_LATEST_JOBS = 10_000


def with_all_queues(queue: BaseQueue, session: Session, overview: Overview) -> Overview:
    """The overview with an empty depth for each queue that keeps up, all sorted by name.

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
    return replace(overview, depths=[depths[name] for name in sorted(depths)])


def unworked_queues(queue: BaseQueue, session: Session, overview: Overview) -> set[str]:
    """The queues that no worker takes, or whose next job is of a task that none takes from them."""
    workers = overview.workers
    names = {d.queue for d in overview.depths if not any(works_queue(w, d.queue) for w in workers)}
    if c := columns_of(queue.model).as_jobs:
        with steered(connection := connection_for(session, c), CLAIM_PLANS):
            fronts = connection.execute(_first_due_tasks(c)).all()
        # A job that no worker has routed yet is in no queue.
        names.update(name for name, task in fronts if name and not has_taker(workers, name, task))
    return names


@per_model
def _first_due_tasks(c: JobColumns) -> AnySelect:
    """Workers pass over the jobs of tasks that they lack, so those end up first in their lanes."""
    heads = select(lane_heads(c)).limit(constant(MOST_LANES)).subquery("heads")
    first = in_lane(c, heads, [c.run_at <= NOW]).add_columns(c.task).limit(constant(1)).lateral()
    return select(heads.c.queue, first.c.task).join_from(heads, first, true()).distinct()


def declared_queues(queue: BaseQueue) -> set[str]:
    """The named queues that the application's tasks declare, or else the default one."""
    tasks = queue.tasks.values() if isinstance(queue, JobQueue) else ()
    return {task.queue for task in tasks} or {DEFAULT_QUEUE}


def works_queue(worker: WorkerRecord, name: str) -> bool:
    return worker.is_alive and (not worker.queues or name in worker.queues)


def has_taker(workers: Iterable[WorkerRecord], name: str, task: str) -> bool:
    """Whether a live worker both takes this queue and knows this task."""
    return any(task in each.tasks and works_queue(each, name) for each in workers)
