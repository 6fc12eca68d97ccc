"""Which workers are alive.

Each worker writes a `Report` to the registry table every few seconds, and removes it when it stops.
An entry that has gone silent therefore marks a worker that crashed or lost its connection. One
whose connection has closed too, as a killed one's does, is known by the first report it misses.
"""

import os
import socket
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Double, exists, func, select, text, update

from sqla_queue.db import backends, readings, registry
from sqla_queue.db.expressions import NOW, AnyRow, Condition, constant, from_now, has_status
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import QueueColumns

REPORT_EVERY = 3.0
SILENT_AFTER = 15.0
FORGOTTEN_AFTER = 3600.0
_LEAST_SILENCE = 5.0
_LATE_AFTER = timedelta(seconds=REPORT_EVERY + 1)

# A pid means something only on one server, and until that restarts.
_SERVER = "CAST(date_part('epoch', pg_catalog.pg_postmaster_start_time()) AS text)"
_OWN_BACKEND = text(f"SELECT {_SERVER}, pg_catalog.pg_backend_pid()")
_BACKENDS = text(f"SELECT {_SERVER}, array_agg(pid) FROM pg_catalog.pg_stat_activity")


@dataclass(frozen=True)
class RefusalReport:
    """Jobs that a worker passes over, because the database refuses to write their rows."""

    message: str
    count: int
    examples: list[str]
    """The ids of a few."""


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
    problems: list[str] = field(default_factory=list)
    """Why it is not healthy, if it isn't."""
    refusals: list[RefusalReport] = field(default_factory=list)
    label_rules: dict[str, str] = field(default_factory=dict)
    """How it sorts each task's jobs into lanes."""
    application_name: str = ""
    """What `pg_stat_activity` shows for its handlers' connections."""
    has_had_room_for: float = 0.0
    """The seconds for which it has had a free slot, and found nothing to claim for it."""
    rest: float = 0.0
    """The seconds by which its next report may be late, as it is to one of many idle tenants."""
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)


@dataclass(frozen=True, kw_only=True)
class WorkerRecord(Report):
    name: str
    seen_at: datetime
    is_alive: bool


def report(
    connection: Connection, c: QueueColumns, name: str, report: Report, *, is_direct: bool = False
) -> None:
    """If no pooler stands between, the backend is the worker's own, and the entry names it."""
    data = asdict(report)
    if is_direct:
        if _OWN_BACKEND not in connection.info:
            connection.info[_OWN_BACKEND] = readings.read(connection, _OWN_BACKEND)
        data["backend"] = [*chain(*connection.info[_OWN_BACKEND] or ())]
    connection.execute(registry.put(c, registry.Kind.WORKER), {"name": name, "data": data})


def vouch_for(connection: Connection, c: QueueColumns, name: str) -> None:
    """Renew a worker's entry on its behalf, when it is too busy to report."""
    entry = c.registry.c
    is_its_entry = (entry.kind == constant(registry.Kind.WORKER)) & (entry.name == name)
    connection.execute(update(c.registry).where(is_its_entry).values(updated_at=NOW))


def leave(connection: Connection, c: QueueColumns, name: str) -> None:
    connection.execute(registry.remove(c, registry.Kind.WORKER, c.registry.c.name == name))


def is_alive(c: QueueColumns) -> Condition:
    """For a worker's entry in the registry."""
    return c.registry.c.updated_at > from_now(-(_rest(c) + constant(round(SILENT_AFTER))))


def _rest(c: QueueColumns) -> ColumnElement[float]:
    rest = c.registry.c.data.op("->>")(constant("rest")).cast(Double)
    return func.coalesce(rest, constant(0), type_=Double)


def forget_dead(connection: Connection, c: QueueColumns) -> None:
    is_old = c.registry.c.updated_at < from_now(-FORGOTTEN_AFTER)
    connection.execute(registry.remove(c, registry.Kind.WORKER, is_old))


class Abandoned(NamedTuple):
    """Which of the server's transactions a silent worker has left open."""

    name: str
    silent_for: float
    begun_before: datetime


def abandoned_transactions(connection: Connection, c: QueueColumns) -> dict[str, Abandoned]:
    """By worker, the open transactions of those that have been silent for a lease.

    Those handlers have lost their claims and cannot commit, but their locks would hold up the next
    attempt.
    """
    entry = c.registry.c
    silence = func.greatest(entry.data["lease"].astext.cast(Double), _LEAST_SILENCE)
    silent = registry.entries(c, registry.Kind.WORKER).where(
        entry.updated_at < from_now(-(silence + _rest(c))), ~_holds_a_lease(c, entry.name)
    )
    found = {}
    for each in connection.execute(silent).all():
        if name := each.data.get("application_name"):
            lease, rest = each.data["lease"], each.data.get("rest", 0)
            begun_before = each.updated_at + timedelta(seconds=lease + REPORT_EVERY + rest)
            if backends.has_abandoned_transactions(connection, name, lease, begun_before):
                found[each.name] = Abandoned(name, lease, begun_before)
    return found


def end_transactions(connection: Connection, worker: str, abandoned: Abandoned) -> int:
    ending = backends.end_abandoned_transactions(connection, *abandoned)
    for login in ending.out_of_reach:
        _warn_once(worker, login)
    return ending.ended


def holds_a_lease(connection: Connection, c: QueueColumns, worker: str) -> bool:
    return bool(connection.scalar(select(_holds_a_lease(c, worker))))


def _holds_a_lease(c: QueueColumns, worker: ColumnElement[str] | str) -> Condition:
    return exists().where(
        has_status(c, "processing"), c.claimed_by == worker, c.lease_expires_at > NOW
    )


@lru_cache
def _warn_once(worker: str, login: str) -> None:
    get_logger("sqla_queue.worker").warning(
        "Worker %s is silent, and its open transactions may hold up jobs. This login may not end "
        "those of %s: GRANT pg_signal_backend to the workers' role",
        worker,
        login,
    )


def workers(connection: Connection, c: QueueColumns) -> list[WorkerRecord]:
    """The workers that are alive, and those that went silent within the last hour."""
    is_late = c.registry.c.updated_at < from_now(-_rest(c)) - _LATE_AFTER
    states = is_alive(c).label("is_alive"), is_late.label("is_late")
    query = registry.entries(c, registry.Kind.WORKER).add_columns(*states)
    entries = connection.execute(query).all()
    gone = _disconnected(connection, [each for each in entries if each.is_alive and each.is_late])
    return [
        msgspec.convert(
            {
                **entry.data,
                "name": entry.name,
                "seen_at": entry.updated_at,
                "is_alive": entry.is_alive and entry.name not in gone,
            },
            WorkerRecord,
        )
        for entry in entries
    ]


def _disconnected(connection: Connection, entries: list[AnyRow]) -> set[str]:
    """The names of those whose backend is known to have ended."""
    known = {each.name: each.data["backend"] for each in entries if each.data.get("backend")}
    if not (known and (found := readings.read(connection, _BACKENDS))):
        return set()
    [(server, pids)] = found
    return {name for name, (at, pid) in known.items() if at == server and pid not in pids}
