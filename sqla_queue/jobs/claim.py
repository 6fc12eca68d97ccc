"""The claim: lock due rows with SKIP LOCKED, and lease them.

Every claim is `lease()` applied to picked rows. A worker chooses lanes itself and passes them to
`pick()`. The claim API and `drain()` use `pick_in_order()`, which finds the lanes in SQL.

All claimers start at the head of one unpartitioned table. A randomised start or hash partitions
would give up the order of jobs, and neither is faster in `python -m perf contention`.
"""

import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import (
    CTE,
    BigInteger,
    ColumnElement,
    Double,
    Text,
    Update,
    and_,
    bindparam,
    case,
    desc,
    false,
    func,
    literal_column,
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
    from_now,
    still_has_status,
    update_queue,
)
from sqla_queue.db.keys import keys_in
from sqla_queue.internals.expressions import system_column
from sqla_queue.jobs.adoption import is_in_turn
from sqla_queue.jobs.expiry import in_time
from sqla_queue.jobs.fencing import fenced, held_claims
from sqla_queue.jobs.lanes import due_in_lane, is_open, lane_heads, leading_heads, priorities
from sqla_queue.jobs.large_arguments import size_left_out
from sqla_queue.jobs.routing import as_defaults, priority_in, seen_as_defaults
from sqla_queue.options import MAX_COUNT
from sqla_queue.schema.columns import JobColumns, QueueColumns

# A row's physical address. Each partition numbers its own ctids, so the table is part of it.
_ADDRESS = ("ctid", "tableoid")


def lease(
    c: QueueColumns,
    picked: CTE,
    max_attempts: ColumnElement[int],
    *,
    isolated: bool = False,
    parameters: Mapping[str, Any] | None = None,
    model: Any = None,
) -> Update:
    """The claim of the `picked` rows. Give it `lease_parameters()`, here or on execution.

    `max_attempts` applies to rows that have no cap of their own. With `model`, it is an ORM UPDATE.
    """
    given = parameters or {}
    seconds = bindparam("lease_seconds", given.get("lease_seconds"), Double)
    values: Values = {
        c.status: constant("processing"),
        c.attempts: func.least(c.attempts, constant(MAX_COUNT - 1)) + constant(1),
        c.max_attempts: func.coalesce(c.max_attempts, max_attempts),
        c.claim_token: bindparam("new_token", callable_=new_token, type_=BigInteger),
        c.claimed_by: bindparam("worker_name", given.get("worker_name"), Text),
        c.started_at: NOW,
        # As a subquery, the time is computed once rather than for each row.
        c.lease_expires_at: select(from_now(seconds)).scalar_subquery(),
        c.progress: null(),
        c.isolated: true() if isolated else false(),
        **c.no_rerun,
    }
    if isolated and c.as_jobs:  # only the claim API takes jobs that have not been routed
        values |= as_defaults(c.as_jobs, c.table)
    return update_queue(c, values, model).where(is_picked(c, picked))


def lease_parameters(seconds: float, claimed_by: str, token: int | None = None) -> dict[str, Any]:
    """Without a `token`, each execution of the claim draws its own."""
    parameters: dict[str, Any] = {"lease_seconds": seconds, "worker_name": claimed_by}
    if token is not None:
        parameters["new_token"] = token
    return parameters


def new_token() -> int:
    return secrets.randbits(63)


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def by_task(task: ColumnElement[str], numbers: Mapping[str, int]) -> ColumnElement[int]:
    """The number that belongs to a row's task, such as its `max_attempts`."""
    return case(*((task == constant(name), constant(n)) for name, n in numbers.items()))


def pick(
    c: QueueColumns,
    lanes: FromClause,
    where: Sequence[Condition],
    limit: ColumnElement[int],
    *,
    despite_duplicates: bool = False,
    most_bytes: ColumnElement[int] | None = None,
) -> CTE:
    """Lock up to `limit` rows, going through `lanes` in order and taking `take` rows from each.

    Rows are locked only as they are read, so no more than `limit` ever are. Without MATERIALIZED,
    the planner could run this again for every row that it updates.

    Enqueueing a duplicate locks the existing unique job so that claims skip it. With
    `despite_duplicates` such jobs are picked too, for updates that don't run them.

    With `most_bytes`, no job is picked after the one whose payload brings the sum to that.
    """
    jobs = c.as_jobs if most_bytes is not None else None
    locked = (
        due_in_lane(c, lanes, [*where, *is_in_turn(c)])
        .add_columns(*(system_column(c.table, name).label(f"at_{name}") for name in _ADDRESS))
        .add_columns(c.started_at.is_not(None).label("has_run"))
        .add_columns(*[_payload_size(jobs).label("size")] if jobs else ())
        .limit(limit)
        .with_for_update(of=c.table, skip_locked=True, key_share=despite_duplicates)
        .lateral("_locked")
    )
    share = select(locked).limit(lanes.c.take).offset(lanes.c.get("skip")).correlate(lanes)
    taken = share.lateral("_taken")
    position = [lanes.c.position] if "position" in lanes.c else []
    picked = (
        select(taken, *position)
        .select_from(lanes.join(taken, true()))
        .where(is_open(c, lanes))
        .limit(limit)
    )
    if jobs:
        rows = picked.subquery("_unweighed")
        before = func.sum(rows.c.size).over(rows=(None, 0)) - rows.c.size
        weighed = select(rows, before.label("before")).subquery("_weighed")
        picked = select(weighed).where(weighed.c.before < most_bytes)
    return picked.cte("_picked").prefix_with("MATERIALIZED")


def _payload_size(c: JobColumns) -> ColumnElement[int]:
    """Only unpacking a compressed payload shows its size, which `#>` does with an empty path."""
    unpacked = c.payload.op("#>")(literal_column("'{}'"))
    own = case(
        (func.pg_column_compression(c.payload).is_(None), func.pg_column_size(c.payload)),
        else_=func.pg_column_size(unpacked),
    )
    return own + size_left_out(c.payload)


def pick_given(c: QueueColumns) -> CTE:
    """Lock those rows of `fencing.claim_parameters()` that are still pending."""
    return (
        select(*(system_column(c.table, name).label(f"at_{name}") for name in _ADDRESS))
        .select_from(c.table)
        .where(fenced(c, held_claims(c)), still_has_status(c, "pending"))
        .with_for_update(of=c.table, skip_locked=True, key_share=True)
        .cte("_picked")
        .prefix_with("MATERIALIZED")
    )


def is_picked(c: QueueColumns, picked: CTE) -> Condition:
    """Matches the picked rows by physical address, which cannot change while they are locked.

    A row that somebody changed since the statement began is passed over, and claimed next time.
    """
    return and_(*(system_column(c.table, name) == picked.c[f"at_{name}"] for name in _ADDRESS))


def pick_in_order(
    c: QueueColumns, where: Sequence[Condition], limit: int, known: CTE | None = None
) -> CTE:
    """Lock the first `limit` due rows by priority, due time and key.

    With the heads of the `known` lanes, no others are looked for.
    """
    count, given, where = constant(limit), where, [*where, *in_time(c, {})]
    if c.as_jobs is None:  # rows have one lane for each priority, so lanes need no merging
        each = select(priorities(c)) if known is None else select(known).order_by(desc("lane_id"))
        return pick(c, each.add_columns(count.label("take")).subquery("_lanes"), where, count)

    heads = leading_heads(c.as_jobs, given, limit) if known is None else known
    whole, shares = (
        select(heads, count.label("take")),
        _shares(c, heads, seen_as_defaults(c.as_jobs, heads, where), count),
    )
    # Each lane first gives its share. Rows that others have locked leave that short, so a second
    # round over the lanes of the same priority makes up the difference.
    rounds = union_all(
        select(shares, constant(0).label("skip"), constant(1).label("round")),
        whole.add_columns(shares.c.take, constant(2)).outerjoin_from(
            heads, shares, heads.c.lane_id == shares.c.lane_id
        ),
    ).subquery("_rounds")
    rest = lane_heads(c, after=select(func.max(heads.c.lane_id)).scalar_subquery())
    leading = select(*(rounds.c[name] for name in (*rest.c.keys(), "take", "skip")))
    # The other lanes are looked up only if locks have left the claim short even so.
    lanes = union_all(
        leading.order_by(priority_in(rounds).desc(), rounds.c.round, rounds.c.run_at),
        *([select(rest, count, constant(0))] if known is None else ()),
    )
    ordered = lanes.subquery("_lanes")
    locked = pick(c, ordered, seen_as_defaults(c.as_jobs, ordered, where), count)
    # The second round skips the rows of the first by counting them, so no row may be updated until
    # both are over. Sorting ensures that, because a sort reads all its input first.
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
        .order_by(priority_in(heads).desc(), peek.c.run_at, *keys_in(c, peek))
        .limit(count)
        .subquery("_first_rows")
    )
    return select(first, func.count().label("take")).group_by(*first.c).cte("_shares")
