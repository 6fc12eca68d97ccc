"""Leases: renewing those of running jobs, and taking back the jobs whose lease ran out.

A claim lasts until `lease_expires_at`, which a live worker keeps moving forward. Once that time has
passed, anybody may reclaim the job, which requeues it as a failed attempt.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import (
    Boolean,
    Connection,
    Double,
    Text,
    Update,
    and_,
    bindparam,
    cast,
    func,
    null,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import JSONB

from sqla_queue.db.chains import Chain
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    from_now,
    has_status,
    still_has_status,
    update_queue,
)
from sqla_queue.db.keys import labelled_keys, same_row
from sqla_queue.jobs.failure_log import log_deaths
from sqla_queue.jobs.fencing import Claim, claim_parameters, claims_that_hold, fenced, held_claims
from sqla_queue.jobs.retry import is_last_attempt, requeueing, statuses_after_requeue
from sqla_queue.schema.columns import Key, QueueColumns, per_model
from sqla_queue.status import Status

RECLAIM_BATCH = 5_000
LEASE_EXPIRED = "Lease expired: the worker died, stalled or lost its connection"


class Renewal(NamedTuple):
    cancel_requested: bool
    is_renewed: bool
    """False if somebody has the row locked."""


def renew(
    connection: Connection,
    c: QueueColumns,
    claims: Sequence[Claim],
    lease: float,
    progress: Sequence[str | None] = (),
    *,
    spares_snapshots: bool = False,
) -> dict[int, Renewal]:
    """Renew leases. The answer is keyed by index in `claims`, and omits those that are gone."""
    parameters = claim_parameters(c, claims, progress=progress) | {"lease_seconds": lease}
    statement = _renew(c, spares_snapshots=spares_snapshots)
    holding = connection.execute(statement, parameters)
    return {position - 1: Renewal(*state) for position, *state in holding}


@per_model
def _renew(c: QueueColumns, *, spares_snapshots: bool = False) -> AnySelect:
    """Renew leases and store progress. Selects `holding()`, and whether each lease was renewed.

    It never waits: a locked row is skipped, which is safe because it cannot be reclaimed either.
    With `spares_snapshots`, rows under the weak lock of `fencing.pin()` are skipped too.
    """
    held = held_claims(c, progress=Text())
    free = (
        select(*labelled_keys(c), held.c.progress, held.c.position)
        .where(fenced(c, held))
        .with_for_update(of=c.table, key_share=not spares_snapshots, skip_locked=True)
        .cte("_unlocked")
    )
    renewed = update_queue(
        c,
        {
            c.lease_expires_at: from_now(bindparam("lease_seconds", type_=Double)),
            c.progress: func.coalesce(cast(free.c.progress, JSONB), c.progress),
        },
    ).where(same_row(c, free))
    is_renewed = held.c.position.in_(select(free.c.position))
    return claims_that_hold(c, held).add_columns(is_renewed).add_cte(renewed.cte("_renewed"))


def reclaim(
    connection: Connection, c: QueueColumns, claims: Sequence[Claim] | None = None
) -> dict[Key, Status]:
    """Take back rows whose lease ran out, or only those among `claims`."""
    parameters = {} if claims is None else claim_parameters(c, claims)
    rows = _reclaim(c, is_given=claims is not None).execute(connection, parameters)
    statuses = statuses_after_requeue(connection, c, rows)
    log_deaths(connection, c, statuses)
    return statuses


@per_model
def _reclaim(c: QueueColumns, *, is_given: bool) -> Chain:
    """Requeue a batch of rows whose lease ran out.

    A crash ends all of a worker's jobs, whichever of them caused it. So a job dies of a lapse on
    its last attempt only if it ran isolated. Any other job gets that attempt again.
    """
    has_lapsed = and_(still_has_status(c, "processing"), c.lease_expires_at < NOW)
    chosen = [fenced(c, held_claims(c)), has_lapsed] if is_given else [is_expired(c)]
    expired = (
        select(
            *labelled_keys(c),
            c.claim_token.label("token"),
            cast(null(), Double).label("delay"),
            and_(is_last_attempt(c), ~c.isolated).label("free"),
            cast(null(), Boolean).label("fatal"),
            cast(constant(LEASE_EXPIRED), Text).label("error"),
            cast(null(), Text).label("traceback"),
        )
        .where(*chosen)
        .limit(constant(RECLAIM_BATCH))
        .with_for_update(of=c.table, skip_locked=True)
        .subquery("_locked")
    )
    # Citus cannot read back a CTE that itself locks the rows of a join with a function.
    locked = select(expired).cte("_expired").prefix_with("MATERIALIZED")
    return requeueing(c, locked, {c.lease_lapsed: true()})


def is_expired(c: QueueColumns) -> Condition:
    return and_(has_status(c, "processing"), c.lease_expires_at < NOW)


@per_model
def isolate(c: QueueColumns) -> Update:
    """Record that claimed jobs run apart from all others whose lease has run out before."""
    return update_queue(c, {c.isolated: true()}).where(fenced(c, held_claims(c)))
