"""The progress of jobs whose own row cannot be written, because their handler has it locked.

It goes to the registry under the claim's token and the job's key, where readers look for it.
"""

from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection, Text, cast, func, select

from sqla_queue.db import registry
from sqla_queue.db.expressions import constant, has_status
from sqla_queue.jobs.fencing import Claim
from sqla_queue.schema.columns import QueueColumns


def put(connection: Connection, c: QueueColumns, progress: Iterable[tuple[Claim, str]]) -> None:
    entries = [
        {"name": f"{claim.token} {claim.key!r}", "data": msgspec.json.decode(encoded)}
        for claim, encoded in progress
    ]
    connection.execute(registry.put(c, registry.Kind.PROGRESS), entries)


def forget_finished(connection: Connection, c: QueueColumns) -> None:
    token = func.split_part(c.registry.c.name, constant(" "), constant(1))
    held = select(cast(c.claim_token, Text)).where(has_status(c, "processing"))
    is_over = token.not_in(held.where(c.claim_token.is_not(None)))
    connection.execute(registry.remove(c, registry.Kind.PROGRESS, is_over))
