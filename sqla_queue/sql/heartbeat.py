"""Renewing leases, and other statements on rows that stay claimed."""

from sqlalchemy import Double, Text, Update, bindparam, cast, func, select, true
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.sql.selectable import FromClause

from sqla_queue.schema.columns import QueueColumns, per_model
from sqla_queue.sql.elements import from_now, has_status, update_queue
from sqla_queue.sql.keys import claims, fenced, labelled_keys, same_row
from sqla_queue.sql.typing import AnySelect


@per_model
def heartbeat(c: QueueColumns, *, spares_snapshots: bool = False) -> AnySelect:
    """Renew leases and store progress. Returns `holding`, and whether each was renewed.

    It never waits. A row that somebody has locked is passed over, and cannot be reclaimed either.
    With `spares_snapshots`, that includes the weak lock of `pin`.
    """
    held = claims(c, progress=Text())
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
    return _holding(c, held).add_columns(is_renewed).add_cte(renewed.cte("_renewed"))


@per_model
def holding(c: QueueColumns) -> AnySelect:
    """The position of each claim that holds, and whether its job was asked to cancel."""
    return _holding(c, claims(c))


def _holding(c: QueueColumns, held: FromClause) -> AnySelect:
    return select(held.c.position, c.cancel_requested).where(fenced(c, held))


@per_model
def claimed_with(c: QueueColumns) -> AnySelect:
    token = bindparam("token", type_=c.claim_token.type)
    return select(*c.keys).where(has_status(c, "processing"), c.claim_token == token)


@per_model
def lock(c: QueueColumns, *, skip_locked: bool) -> AnySelect:
    """Lock the rows whose claims hold, and return their positions."""
    held = claims(c)
    return (
        select(held.c.position)
        .where(fenced(c, held))
        .with_for_update(of=c.table, skip_locked=skip_locked)
    )


@per_model
def pin(c: QueueColumns) -> AnySelect:
    """`holding`, with a lock that keeps the rows from being reclaimed but lets a cancel through."""
    return holding(c).with_for_update(of=c.table, read=True, key_share=True)


@per_model
def isolate(c: QueueColumns) -> Update:
    return update_queue(c, {c.isolated: true()}).where(fenced(c, claims(c)))
