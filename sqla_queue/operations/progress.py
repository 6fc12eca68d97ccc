"""The progress of jobs whose own row cannot be written, because their handler has it locked.

It goes to the registry under the claim's token and the job's key, where readers look for it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
from sqlalchemy import Connection, Text, cast, func, select

from sqla_queue.operations.outcomes import Claim
from sqla_queue.operations.records import JobRecord
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.sql import registry
from sqla_queue.sql.elements import constant, has_status
from sqla_queue.status import Status


def put(connection: Connection, c: QueueColumns, progress: Iterable[tuple[Claim, str]]) -> None:
    entries = [
        {"name": f"{claim.token} {claim.key!r}", "data": msgspec.json.decode(encoded)}
        for claim, encoded in progress
    ]
    connection.execute(registry.put(c, registry.Kind.PROGRESS), entries)


def added_to(connection: Connection, c: QueueColumns, jobs: Sequence[JobRecord]) -> list[JobRecord]:
    names = {
        index: f"{job.columns[c.claim_token.key]} {tuple(job.columns[k.key] for k in c.keys)!r}"
        for index, job in enumerate(jobs)
        if job.status == Status.PROCESSING
    }
    if not names:
        return list(jobs)
    entries = registry.entries(c, registry.Kind.PROGRESS)
    rows = connection.execute(entries.where(c.registry.c.name.in_(names.values())))
    found = {entry.name: entry.data for entry in rows}
    return [
        replace(job, progress=found[names[index]]) if names.get(index) in found else job
        for index, job in enumerate(jobs)
    ]


def forget_finished(connection: Connection, c: QueueColumns) -> None:
    token = func.split_part(c.registry.c.name, constant(" "), constant(1))
    held = select(cast(c.claim_token, Text)).where(has_status(c, "processing"))
    is_over = token.not_in(held.where(c.claim_token.is_not(None)))
    connection.execute(registry.remove(c, registry.Kind.PROGRESS, is_over))
