"""The registry of live workers."""

import os
import socket
from dataclasses import asdict, dataclass, field
from datetime import datetime

import msgspec
from sqlalchemy import Connection

from sqla_queue.operations import quota
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.sql import registry
from sqla_queue.sql.elements import NOW, from_now

REPORT_EVERY = 3.0
SILENT_AFTER = 15.0
FORGOTTEN_AFTER = 3600.0


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a worker says of itself."""

    queues: list[str]
    """Empty if it works them all."""
    tasks: list[str]
    concurrency: int
    lease: float
    running: int
    jobs_ended: int
    stalled_for: float
    """Seconds since its claimer last got through a step."""
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)


@dataclass(frozen=True, kw_only=True)
class WorkerRecord(Report):
    name: str
    seen_at: datetime
    is_alive: bool


def report(connection: Connection, c: QueueColumns, name: str, report: Report) -> None:
    entry = {"name": name, "data": asdict(report)}
    connection.execute(registry.put(c, registry.Kind.WORKER), entry)


def leave(connection: Connection, c: QueueColumns, name: str) -> None:
    connection.execute(registry.remove(c, registry.Kind.WORKER, c.registry.c.name == name))


def tidy(connection: Connection, c: QueueColumns) -> None:
    """Forget workers that died long ago, and rate windows that have run out."""
    is_old = c.registry.c.updated_at < from_now(-FORGOTTEN_AFTER)
    connection.execute(registry.remove(c, registry.Kind.WORKER, is_old))
    quota.forget_expired(connection, c)


def workers(connection: Connection, c: QueueColumns) -> list[WorkerRecord]:
    """The workers that are alive, and those that went silent within the last hour."""
    entries = registry.entries(c, registry.Kind.WORKER).add_columns(NOW.label("now"))
    return [
        msgspec.convert(
            {
                **entry.data,
                "name": entry.name,
                "seen_at": entry.updated_at,
                "is_alive": (entry.now - entry.updated_at).total_seconds() < SILENT_AFTER,
            },
            WorkerRecord,
        )
        for entry in connection.execute(entries)
    ]
