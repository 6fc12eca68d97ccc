"""The numbers that one scrape reads from a queue's database."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.settings import configure
from sqla_queue.jobs.pause import ALL_QUEUES
from sqla_queue.maintenance import server_stats
from sqla_queue.monitoring.named_queues import declared_queues
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.monitoring.tenants import has_schemas
from sqla_queue.queries.depths import LIVE_STATES, QueueDepth
from sqla_queue.schema.columns import QueueColumns, columns_of

RECENT = 300
"""Seconds over which rates are taken."""

MEANINGS = {
    "up": "Whether the queue's database answered.",
    "jobs": "Live jobs by state.",
    "lag_seconds": "How long the oldest due job has been due.",
    "paused": "Whether the queue is paused.",
    "workers": "Workers that are alive, or went silent within the last hour.",
    "worker_slots": "Jobs that the live workers can run at once.",
    "schedules": "The schedules of a task.",
    "schedule_overdue": "Whether a tick has passed that no worker enqueued.",
    "recent_per_second": "Jobs done, cancelled or dead, and attempts failed, over five minutes.",
    "recent_wait_seconds": "Mean time from due to started of the jobs done in five minutes.",
    "recent_duration_seconds": "Mean time from started to done of the jobs done in five minutes.",
    "live_tuples": "The server's estimate of the table's rows.",
    "dead_tuples": "The server's estimate of the table's rows that await vacuum.",
    "table_bytes": "The table's size at its last vacuum or analyze.",
    "wal_written_bytes_total": "Write-ahead log that the whole server has written.",
    "wal_size_bytes": "Write-ahead log on disk. Needs the pg_monitor role.",
    "connections": "Client connections of the whole server.",
    "connection_limit": "Connections that roles without special rights can have.",
}

# Prometheus usually gives up on a scrape after ten seconds. Timing out before that lets a locked
# table show as `up` 0.
_SETTINGS = {"statement_timeout": "5s"}


class Measurement(NamedTuple):
    name: str
    value: float
    labels: Mapping[str, str] = {}


def read(queue: BaseQueue) -> list[Measurement]:
    """With `schemas=`, the queue has the server's numbers and each tenant has its table's."""
    with open_session(queue) as session:
        configure(connection := session.connection(), _SETTINGS, local=True)
        of_server = list(_server(connection)) if queue.schema is None else []
        if has_schemas(queue):
            return of_server
        return [
            *_depths(session, queue),
            *_workers(session, queue),
            *_rates(session, queue),
            *_table(connection, columns_of(queue.model)),
            *of_server,
        ]


def _depths(session: Session, queue: BaseQueue) -> Iterator[Measurement]:
    # An empty queue reports zeros, since a series that vanishes cannot be alerted on.
    all_paused = ALL_QUEUES in queue.paused(session)
    depths = {name: QueueDepth(name, is_paused=all_paused) for name in declared_queues(queue)}
    depths |= {depth.queue: depth for depth in queue.depths(session)}
    for name, depth in sorted(depths.items()):
        for state in LIVE_STATES:
            yield Measurement("jobs", getattr(depth, state), {"queue": name, "state": state})
        yield Measurement("lag_seconds", depth.lag or 0, {"queue": name})
        yield Measurement("paused", depth.is_paused, {"queue": name})


def _workers(session: Session, queue: BaseQueue) -> Iterator[Measurement]:
    workers = queue.workers(session)
    alive = [worker for worker in workers if worker.is_alive]
    yield Measurement("workers", len(alive), {"state": "alive"})
    yield Measurement("workers", len(workers) - len(alive), {"state": "silent"})
    yield Measurement("worker_slots", sum(worker.concurrency for worker in alive))
    for each in queue.schedule_counts(session):
        yield Measurement("schedules", each.schedules, {"task": each.task})
        yield Measurement("schedule_overdue", bool(each.overdue), {"task": each.task})


def _rates(session: Session, queue: BaseQueue) -> Iterator[Measurement]:
    [recent] = queue.activity(session, RECENT, buckets=1).buckets
    for outcome in ("done", "cancelled", "dead", "failed"):
        yield Measurement(
            "recent_per_second", getattr(recent, outcome) / RECENT, {"outcome": outcome}
        )
    if recent.mean_wait is not None:
        yield Measurement("recent_wait_seconds", recent.mean_wait)
    if recent.mean_duration is not None:
        yield Measurement("recent_duration_seconds", recent.mean_duration)


def _table(connection: Connection, c: QueueColumns) -> Iterator[Measurement]:
    tuples = server_stats.tuples(connection, c)
    yield Measurement("live_tuples", tuples.live)
    yield Measurement("dead_tuples", tuples.dead)
    yield Measurement("table_bytes", tuples.table_bytes)


def _server(connection: Connection) -> Iterator[Measurement]:
    wal, clients = server_stats.wal(connection), server_stats.connections(connection)
    if wal.position is not None:
        yield Measurement("wal_written_bytes_total", wal.position)
    if wal.size is not None:
        yield Measurement("wal_size_bytes", wal.size)
    if clients:
        yield Measurement("connections", clients.used)
        yield Measurement("connection_limit", clients.limit)
