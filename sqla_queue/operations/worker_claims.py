"""Acting on all of one worker's claims, from outside its process."""

from collections.abc import Collection

from sqlalchemy import Connection, select

from sqla_queue.operations import outcomes
from sqla_queue.operations.outcomes import HeldClaim
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.sql.elements import from_now, has_status
from sqla_queue.sql.typing import AnySelect


def renew(
    connection: Connection,
    c: QueueColumns,
    worker: str,
    lease: float,
    tokens: Collection[int],
    made_within: float,
) -> None:
    """Renew its claims that have one of `tokens` or were made in the last `made_within` seconds."""
    is_recent = c.started_at > from_now(-made_within)
    rows = connection.execute(_held(c, worker).add_columns(is_recent))
    claims = [
        HeldClaim(tuple(key), token) for *key, token, recent in rows if recent or token in tokens
    ]
    if claims:
        outcomes.renew(connection, c, claims, lease, spares_snapshots=True)


def lock(connection: Connection, c: QueueColumns, worker: str) -> tuple[list[HeldClaim], bool]:
    """Lock its claims that nobody else has locked. Also returns whether those are all."""
    locked = connection.execute(_held(c, worker).with_for_update(skip_locked=True)).all()
    are_all = len(locked) == len(connection.execute(_held(c, worker)).all())
    return [HeldClaim(tuple(key), token) for *key, token in locked], are_all


def _held(c: QueueColumns, worker: str) -> AnySelect:
    return select(*c.keys, c.claim_token).where(has_status(c, "processing"), c.claimed_by == worker)
