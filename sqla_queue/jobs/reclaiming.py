"""Taking back the jobs whose lease ran out, all but those that the database refuses to requeue."""

import math
from functools import partial

from sqlalchemy import Double, bindparam, func, select

from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch
from sqla_queue.db.keys import is_not_among
from sqla_queue.jobs import leases
from sqla_queue.jobs.fencing import Claim
from sqla_queue.jobs.refusals import Block, Refusals, bury
from sqla_queue.jobs.refused_claims import as_claims, passed_over
from sqla_queue.schema.columns import QueueColumns, per_model


def expired(
    block: Block,
    c: QueueColumns,
    refusals: Refusals[Claim],
    limit: int = leases.RECLAIM_BATCH,
    within: float = math.inf,
) -> list[Claim]:
    """Claims that ran out in the last `within` seconds, and are neither locked nor passed over."""
    parameters = passed_over(c, refusals) | {"within": within}
    with block() as connection:
        return as_claims(connection.execute(_expired(c, limit), parameters))


@per_model
def _expired(c: QueueColumns, limit: int) -> AnySelect:
    since = func.to_timestamp(epoch(NOW) - bindparam("within", type_=Double))
    return (
        select(*c.keys, c.claim_token)
        .where(leases.is_expired(c), c.lease_expires_at >= since, is_not_among(c, "passed_over"))
        .order_by(c.lease_expires_at)
        .limit(constant(limit))
        .with_for_update(of=c.table, skip_locked=True)
    )


def take_back(block: Block, c: QueueColumns, refusals: Refusals[Claim], claims: list[Claim]) -> int:
    """Reclaim those of `claims` that are still expired, and refused ones that are due a retry."""

    def write(part: list[Claim]) -> int:
        with block() as connection:
            return len(leases.reclaim(connection, c, part))

    before = refusals.passes
    for batch in (claims, refusals.due()):
        refusals.attempt(batch, write, partial(bury, block, c, "processing"))
    return refusals.passes - before
