"""Leases: renewing those of running jobs, and taking back the jobs whose lease ran out."""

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

from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    from_now,
    has_status,
    update_queue,
)
from sqla_queue.db.keys import labelled_keys, same_row
from sqla_queue.jobs.failure_log import log_deaths
from sqla_queue.jobs.fencing import Claim, claim_parameters, claims_that_hold, fenced, held_claims
from sqla_queue.jobs.retry import is_last_attempt, requeueing, statuses_after_requeue
from sqla_queue.schema.columns import Key, QueueColumns, per_model
from sqla_queue.status import Status


class Renewal(NamedTuple):
    cancel_requested: bool
    is_renewed: bool
    """False if somebody has the row locked."""


def reclaim(connection: Connection, c: QueueColumns) -> dict[Key, Status]:
    """Take back rows whose lease ran out."""
    statuses = statuses_after_requeue(connection, c, connection.execute(_reclaim(c)).all())
    log_deaths(connection, c, statuses)
    return statuses


def renew(
    connection: Connection,
    c: QueueColumns,
    claims: Sequence[Claim],
    lease: float,
    progress: Sequence[str | None] = (),
    *,
    spares_snapshots: bool = False,
) -> dict[int, Renewal]:
    """Renew leases. The answer has the index of each claim that holds."""
    parameters = claim_parameters(c, claims) | {"claims_progress": progress, "lease_seconds": lease}
    statement = _renew(c, spares_snapshots=spares_snapshots)
    holding = connection.execute(statement, parameters)
    return {position - 1: Renewal(*state) for position, *state in holding}


RECLAIM_BATCH = 5_000
LEASE_EXPIRED = "Lease expired: the worker died, stalled or lost its connection"


@per_model
def _reclaim(c: QueueColumns) -> AnySelect:
    """Take back rows whose lease ran out.

    A lapse on the last attempt is fatal only to a row that ran isolated. Any other may have died
    with a neighbour, or never have started, and gets that attempt again.
    """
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
        .where(is_expired(c))
        .order_by(c.lease_expires_at)
        .limit(constant(RECLAIM_BATCH))
        .with_for_update(skip_locked=True)
        .cte("_expired")
        .prefix_with("MATERIALIZED")
    )
    return requeueing(c, expired, {c.lease_lapsed: true()})


@per_model
def has_expired(c: QueueColumns) -> AnySelect:
    """Whether `reclaim` would find a row."""
    expired = select(true()).where(is_expired(c)).order_by(c.lease_expires_at)
    return expired.limit(constant(1)).with_for_update(of=c.table, skip_locked=True)


def is_expired(c: QueueColumns) -> Condition:
    return and_(has_status(c, "processing"), c.lease_expires_at < NOW)


@per_model
def _renew(c: QueueColumns, *, spares_snapshots: bool = False) -> AnySelect:
    """Renew leases and store progress. Returns `holding`, and whether each was renewed.

    It never waits. A row that somebody has locked is passed over, and cannot be reclaimed either.
    With `spares_snapshots`, that includes the weak lock of `pin`.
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


@per_model
def isolate(c: QueueColumns) -> Update:
    return update_queue(c, {c.isolated: true()}).where(fenced(c, held_claims(c)))
