"""Enqueueing: writing the jobs that a session has buffered.

`enqueue()` does no I/O. It puts a `NewJob` in the session's buffer (see `buffer.py`), and the next
flush inserts it here, records what it waits for, and wakes the workers.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import InstanceState, Session

from sqla_queue.codec.arguments import Snapshot
from sqla_queue.db.transactions import in_transaction
from sqla_queue.jobs import history_period, large_arguments
from sqla_queue.jobs.aliases import use_names_of_duplicates
from sqla_queue.jobs.buffer import Connect
from sqla_queue.jobs.debounce import DEBOUNCE_MAX, insert_or_put_off
from sqla_queue.jobs.declared_hooks import DeclaredHooks
from sqla_queue.jobs.dependencies import waiting_for
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.insert import PAYLOAD, JobValues, insert_plain
from sqla_queue.jobs.notify import Announcement, announcement_of
from sqla_queue.jobs.options import JobTemplate
from sqla_queue.jobs.signals import hold_back
from sqla_queue.jobs.unique import insert_unless_duplicate
from sqla_queue.schema.columns import JobColumns


@dataclass(eq=False, slots=True)
class NewJob:
    template: JobTemplate
    arguments: Snapshot
    handle: JobHandle
    headers: dict[str, str] | None = None
    key: str | Callable[[], str] | None = None
    """What a `unique=` function made of the arguments, or will once its rows have been saved."""
    dead_hooks: DeclaredHooks | None = None
    large: bytes | None = None
    """The arguments that `parameters()` has left out of the payload."""

    @property
    def writer(self) -> Any:
        return _write_buffered

    @property
    def ready_for(self) -> JobColumns | None:
        return self.template.columns if self.arguments.has_keys else None

    @property
    def rows(self) -> list[InstanceState[Any]]:
        return self.arguments.rows

    def parameters(self) -> dict[str, Any]:
        payload = self.arguments.payload()
        own, values = payload, self.template.values
        if DEBOUNCE_MAX not in values:  # each call replaces such a job's payload, as a whole
            own, self.large = large_arguments.split(self.template.columns, payload)
        parameters = {**values, PAYLOAD: own.decode()}
        if self.key is not None:
            parameters["unique_key"] = self.key() if callable(self.key) else self.key
        elif self.template.unique_by_arguments:
            parameters["unique_key"] = self.arguments.codec.digest(payload)
        if self.headers:
            parameters["headers"] = self.headers
        return parameters


def _write_buffered(session: Session, connect: Connect, jobs: Sequence[NewJob]) -> None:
    for (c, hooks), alike in groupby(jobs, lambda job: (job.template.columns, job.dead_hooks)):
        connection = connect(c.mapper)
        history_period.record_now_and_then(connection, c)
        if hooks:
            hooks.record_now_and_then(connection)
        insert(connection, c, alike, announcement_of(session, connection, c))


def insert(
    connection: Connection, c: JobColumns, jobs: Iterable[NewJob], announcement: Announcement
) -> None:
    """Insert jobs in order, and give their handles their ids."""
    # A parent may be earlier in this same call. Jobs with parents are therefore inserted in groups
    # of their own, once the jobs before them have their ids.
    for (dependant, aliases), neighbours in groupby(jobs, _grouping):
        parents, group = dependant.parent_ids() if dependant else [], list(neighbours)
        rows = [(job.handle, job.parameters() | waiting_for(parents)) for job in group]
        # Jobs with different parents are not duplicates, so the parents become part of the key.
        if dependant and dependant.is_unique:
            lineage = hashlib.sha256(repr(parents).encode()).hexdigest()
            for _, row in rows:
                row["unique_key"] += f" after {lineage}"
        if aliases:
            use_names_of_duplicates(connection, c, aliases, rows)
        if large := [job for job in group if job.large]:
            with in_transaction(connection):
                _insert_rows(connection, c, rows, announcement)
                new = [job for job in large if not job.handle.duplicate]
                large_arguments.store(connection, c, ((j.handle.id or 0, j.large) for j in new))
        else:
            _insert_rows(connection, c, rows, announcement)
        if waiting := [(job.id, row) for job, row in rows if "status" in row and not job.duplicate]:
            keys = {row["serial_key"] for _, row in waiting if "serial_key" in row}
            hold_back(connection, c, [job_id for job_id, _ in waiting if job_id], parents, keys)
    announcement.send()


def _insert_rows(
    connection: Connection, c: JobColumns, rows: list[JobValues], announcement: Announcement
) -> None:
    for (names, _), alike in groupby(rows, lambda row: ((*row[1],), row[1].get(DEBOUNCE_MAX))):
        if DEBOUNCE_MAX in names:
            insert_or_put_off(connection, c, list(alike))
        elif "unique_key" in names:
            insert_unless_duplicate(connection, c, list(alike))
        else:
            insert_plain(connection, c, list(alike), notifies=announcement.take())


def _grouping(job: NewJob) -> tuple[JobTemplate | None, tuple[str, ...]]:
    """The job's template if it has parents, and its task's aliases if it is unique."""
    template = job.template
    aliases = template.aliases if template.aliases and template.is_unique else ()
    return template if template.after else None, aliases
