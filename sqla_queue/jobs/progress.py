"""The progress of jobs whose own row cannot be written, because their handler has it locked.

It goes to the registry under the claim's token and the job's key, where readers look for it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Text, cast, func, select

from sqla_queue.db import registry
from sqla_queue.db.expressions import constant, has_status
from sqla_queue.jobs.fencing import Claim, HeldClaim
from sqla_queue.schema.columns import QueueColumns


def put(connection: Connection, c: QueueColumns, progress: Iterable[tuple[Claim, str]]) -> None:
    entries = [
        {"name": _name(claim), "data": msgspec.json.decode(encoded)} for claim, encoded in progress
    ]
    connection.execute(registry.put(c, registry.Kind.PROGRESS), entries)


def read(
    connection: Connection, c: QueueColumns, claims: Sequence[HeldClaim]
) -> dict[HeldClaim, Any]:
    """The progress that the registry has for any of these claims."""
    if not claims:
        return {}
    by_name = {_name(claim): claim for claim in claims}
    entries = registry.entries(c, registry.Kind.PROGRESS).where(c.registry.c.name.in_(by_name))
    return {by_name[entry.name]: entry.data for entry in connection.execute(entries)}


def forget_finished(connection: Connection, c: QueueColumns) -> None:
    """Delete the entries whose token belongs to no running job."""
    token = func.split_part(c.registry.c.name, constant(" "), constant(1))
    held = select(cast(c.claim_token, Text)).where(has_status(c, "processing"))
    is_over = token.not_in(held.where(c.claim_token.is_not(None)))
    connection.execute(registry.remove(c, registry.Kind.PROGRESS, is_over))


def _name(claim: Claim) -> str:
    return f"{claim.token} {claim.key!r}"
