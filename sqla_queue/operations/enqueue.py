"""Writing enqueued jobs."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from sqla_queue.codec.arguments import Snapshot
from sqla_queue.operations.announce import Announcement, announcement_of
from sqla_queue.operations.buffer import Connect
from sqla_queue.operations.handles import JobHandle
from sqla_queue.operations.sqlstate import is_conflict
from sqla_queue.operations.templates import JobTemplate
from sqla_queue.schema.columns import JobColumns
from sqla_queue.sql import enqueue as enqueue_sql


@dataclass(eq=False, slots=True)
class NewJob:
    template: JobTemplate
    arguments: Snapshot
    handle: JobHandle
    headers: dict[str, str] | None = None

    @property
    def writer(self) -> Any:
        return _write_buffered

    @property
    def ready_for(self) -> JobColumns | None:
        return self.template.columns if self.arguments.has_keys else None

    def parameters(self) -> dict[str, Any]:
        payload = self.arguments.payload()
        parameters = {**self.template.values, "payload_json": payload.decode()}
        if self.template.unique_by_arguments:
            parameters["unique_key"] = self.arguments.codec.digest(payload)
        if self.headers:
            parameters["headers"] = self.headers
        return parameters


_Insert = tuple[JobHandle, dict[str, Any]]


def _write_buffered(session: Session, connect: Connect, jobs: Sequence[NewJob]) -> None:
    for c, same_table in groupby(jobs, lambda job: job.template.columns):
        connection = connect(c.mapper)
        insert(connection, c, same_table, announcement_of(session, connection, c))


def insert(
    connection: Connection, c: JobColumns, jobs: Iterable[NewJob], announcement: Announcement
) -> None:
    """Insert jobs in order, and give their handles their ids."""
    # Jobs with parents go by template, so that parents in this call get their ids first.
    for dependant, neighbours in groupby(jobs, lambda job: job.template.after and job.template):
        parents = dependant.parent_ids() if dependant else []
        rows = [(job.handle, job.parameters() | waiting_for(parents)) for job in neighbours]
        if dependant and dependant.is_unique:  # a job that waits for others is no duplicate
            lineage = hashlib.sha256(repr(parents).encode()).hexdigest()
            for _, row in rows:
                row["unique_key"] += f" after {lineage}"
        for names, alike in groupby(rows, lambda row: tuple(row[1])):
            if "unique_key" in names:
                _insert_unless_duplicate(connection, c, list(alike))
            else:
                _insert_plain(connection, c, list(alike), notifies=announcement.take())
        if waiting := [(job.id, row) for job, row in rows if "status" in row and not job.duplicate]:
            keys = {row["serial_key"] for _, row in waiting if "serial_key" in row}
            hold_back(connection, c, [job_id for job_id, _ in waiting if job_id], parents, keys)
    announcement.send()


def waiting_for(parents: Sequence[int]) -> dict[str, Any]:
    return {"status": "waiting", "parents_left": len(parents)} if parents else {}


def hold_back(
    connection: Connection,
    c: JobColumns,
    ids: Sequence[int],
    parents: Sequence[int],
    serial_keys: Iterable[str],
) -> None:
    """Record what new waiting jobs wait for, and signal workers to look at them."""
    keys = list(serial_keys)
    if ids and parents:
        edges = {"children_id": ids, "parents_id": parents}
        connection.execute(enqueue_sql.insert_dependencies(c), edges)
    if keys or (ids and parents):
        connection.execute(enqueue_sql.signal(c), {"signals_id": parents, "signals_key": keys})


def _insert_unless_duplicate(connection: Connection, c: JobColumns, rows: list[_Insert]) -> None:
    try:
        with connection.begin_nested():
            _insert_unique(connection, c, rows)
    except DBAPIError as error:
        if not is_conflict(error):
            raise
        # A deadlock, or a twin that this snapshot cannot see. One job too many is the lesser evil.
        once: dict[tuple[str, str], JobHandle] = {}
        firsts = [row for row in rows if once.setdefault(_unique(row), row[0]) is row[0]]
        _insert_plain(connection, c, [(job, row | {"unique_key": None}) for job, row in firsts])
        for row in rows:
            first = once[_unique(row)]
            row[0].id, row[0].duplicate = first.id, first is not row[0]


def _insert_plain(
    connection: Connection, c: JobColumns, rows: list[_Insert], *, notifies: bool = False
) -> None:
    handles, values = zip(*rows, strict=True)
    is_delayed = "delay_seconds" in values[0]
    statement = enqueue_sql.insert_jobs(c, delayed=is_delayed, unique=False, notifies=notifies)
    for handle, inserted in zip(handles, connection.execute(statement, values).all(), strict=True):
        handle.id = inserted[0]


def _insert_unique(connection: Connection, c: JobColumns, rows: list[_Insert]) -> None:
    statement = enqueue_sql.insert_jobs(c, delayed="delay_seconds" in rows[0][1], unique=True)
    firsts: dict[tuple[str, str], _Insert] = {}
    for row in rows:
        firsts.setdefault(_unique(row), row)
    # Transactions that take keys in one order cannot deadlock, but serial jobs must keep theirs.
    open_keys = list(firsts) if "serial_key" in rows[0][1] else sorted(firsts)
    ids: dict[tuple[str, str], int] = {}
    inserted: set[JobHandle] = set()
    while open_keys:  # a holder may start between the insert and the look for it
        for task, key, job_id in connection.execute(statement, [firsts[k][1] for k in open_keys]):
            ids[task, key] = job_id
            inserted.add(firsts[task, key][0])
        for started in (False, True):
            if open_keys := [key for key in open_keys if key not in ids]:
                tasks, keys = zip(*open_keys, strict=True)
                holders = connection.execute(
                    enqueue_sql.unique_holders(c, started=started),
                    {"wanted_task": tasks, "wanted_key": keys},
                )
                ids.update(((task, key), job_id) for task, key, job_id in holders)
        open_keys = [key for key in open_keys if key not in ids]
    for row in rows:
        row[0].id, row[0].duplicate = ids[_unique(row)], row[0] not in inserted


def _unique(row: _Insert) -> tuple[str, str]:
    return row[1]["task"], row[1]["unique_key"]
