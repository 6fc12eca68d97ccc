"""The claim: lock due rows with SKIP LOCKED, and lease them."""

import os
import secrets
import socket
from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    CTE,
    BigInteger,
    ColumnElement,
    Text,
    Update,
    and_,
    bindparam,
    cast,
    column,
    false,
    func,
    null,
    select,
    true,
    union_all,
)
from sqlalchemy.sql.selectable import FromClause

from sqla_queue.db.expressions import (
    NOW,
    Condition,
    Values,
    constant,
    epoch,
    from_now,
    update_queue,
)
from sqla_queue.db.keys import keys_in, labelled_keys
from sqla_queue.jobs.lanes import due_in_lane, is_open, lane_heads
from sqla_queue.schema.columns import JobColumns, QueueColumns, RowColumns


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


_ADDRESS = ("ctid", "tableoid")  # each partition counts its own ctids


def new_token() -> int:
    return secrets.randbits(63)


def pick(
    c: QueueColumns,
    lanes: FromClause,
    where: Sequence[Condition],
    limit: ColumnElement[int],
    *,
    despite_duplicates: bool = False,
) -> CTE:
    """Lock up to `limit` rows, going through `lanes` in order and taking `take` rows from each.

    Rows are locked only as they are read, so no more than `limit` ever are. Without
    MATERIALIZED, the planner could run this again for every row that it updates. The lock
    that a duplicate keeps on a unique job holds off a claim, but need not hold off other updates.
    """
    locked = (
        due_in_lane(c, lanes, where)
        .add_columns(*(_system(c, name).label(f"at_{name}") for name in _ADDRESS))
        .limit(limit)
        .with_for_update(of=c.table, skip_locked=True, key_share=despite_duplicates)
        .lateral("_locked")
    )
    share = select(locked).limit(lanes.c.take).offset(lanes.c.get("skip")).correlate(lanes)
    taken = share.lateral("_taken")
    position = [lanes.c.position] if "position" in lanes.c else []
    return (
        select(taken, *position)
        .select_from(lanes.join(taken, true()))
        .where(is_open(c, lanes))
        .limit(limit)
        .cte("_picked")
        .prefix_with("MATERIALIZED")
    )


def lease_values(
    c: QueueColumns, *, seconds: Any, claimed_by: Any, max_attempts: Any, isolated: bool
) -> Values:
    values: Values = {
        c.status: constant("processing"),
        c.attempts: c.attempts + constant(1),
        c.max_attempts: func.coalesce(c.max_attempts, max_attempts),
        c.claim_token: bindparam("new_token", callable_=new_token, type_=BigInteger),
        c.claimed_by: claimed_by,
        c.started_at: NOW,
        c.lease_expires_at: select(from_now(seconds)).scalar_subquery(),  # once, not for each row
        c.progress: null(),
        c.isolated: true() if isolated else false(),
    }
    if isinstance(c, RowColumns):
        values[c.again] = false()
    return values


def lease(c: QueueColumns, picked: CTE, values: Values, model: Any = None) -> Update:
    return update_queue(c, values, model).where(is_picked(c, picked))


DESCRIBED_BEFORE_KEY = 7


def described(c: QueueColumns, task: ColumnElement[str]) -> list[ColumnElement[Any]]:
    """What a handler needs: the fields of a `ClaimedJob` from `task` on, then the key."""
    payload = cast(c.payload, Text) if isinstance(c, JobColumns) else null()
    return [
        task.label("task"),
        epoch(c.run_at).label("due"),
        payload.label("payload"),
        cast(c.headers, Text).label("headers"),
        c.attempts.label("attempt"),
        c.max_attempts.label("max_attempts"),
        c.lease_lapsed.label("has_lapsed"),
        *labelled_keys(c),
    ]


def is_picked(c: QueueColumns, picked: CTE) -> Condition:
    """Goes straight to the rows, whose address cannot change while they are locked.

    A row that somebody changed since the statement began is passed over, and claimed next time.
    """
    return and_(*(_system(c, name) == picked.c[f"at_{name}"] for name in _ADDRESS))


def _system(c: QueueColumns, name: str) -> ColumnElement[Any]:
    return column(name, _selectable=c.table)


def pick_in_order(c: QueueColumns, where: Sequence[Condition], limit: int) -> CTE:
    """Lock the first `limit` due rows by priority, due time and key."""
    heads, count = lane_heads(c), constant(limit)
    whole = select(heads, count.label("take"))
    if not isinstance(c, JobColumns):  # one lane per priority: nothing to interleave
        by_priority = whole.order_by(heads.c[c.priority.name].desc())
        return pick(c, by_priority.subquery("_lanes"), where, count)

    shares = _shares(c, heads, where, count)
    # At each priority, a second round makes up for the rows that other claimers hold.
    rounds = union_all(
        select(shares, constant(0).label("skip"), constant(1).label("round")),
        whole.add_columns(shares.c.take, constant(2)).outerjoin_from(
            heads, shares, heads.c.lane_id == shares.c.lane_id
        ),
    ).subquery("_rounds")
    lanes = select(rounds).order_by(rounds.c.priority.desc(), rounds.c.round, rounds.c.run_at)
    locked = pick(c, lanes.subquery("_lanes"), where, count)
    # The second round skips what the first took by counting, so no row may change before both
    # are over. A sort has to see all its input first.
    return (
        select(locked).order_by(*keys_in(c, locked)).cte("_all_picked").prefix_with("MATERIALIZED")
    )


def _shares(
    c: QueueColumns, heads: FromClause, where: Sequence[Condition], count: ColumnElement[int]
) -> CTE:
    """How many of the first `count` rows stand in each of several lanes. Locks nothing."""
    peek = due_in_lane(c, heads, where).add_columns(c.run_at).limit(count).lateral("_peek")
    lane_count = select(func.count()).select_from(heads).correlate(None).scalar_subquery()
    first = (
        select(heads)
        .join(peek, true())
        .where(lane_count > constant(1), is_open(c, heads))
        .order_by(heads.c.priority.desc(), peek.c.run_at, *keys_in(c, peek))
        .limit(count)
        .subquery("_first_rows")
    )
    return select(first, func.count().label("take")).group_by(*first.c).cte("_shares")
