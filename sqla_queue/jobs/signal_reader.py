"""Reading the signals table from where the last read stopped.

Behind an old snapshot the index keeps an entry for every signal that was ever deleted, so a read
from its start would get slower with each job. Signals commit in no particular order, so their ids
cannot mark a place. Each records its transaction instead, and what is unread are the signals of
the transactions that had not ended at the last read.

On a node of Citus, a signal's transaction and the reader's snapshot are those of different servers.
So there each round of reads begins at the start, and passes over the signals that were left.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Text,
    all_,
    and_,
    any_,
    case,
    cast,
    false,
    func,
    null,
    or_,
    select,
    true,
    tuple_,
)

from sqla_queue.db import locks
from sqla_queue.db.arrays import array, unnest
from sqla_queue.db.citus import is_distributed
from sqla_queue.db.expressions import AnySelect, Condition, constant
from sqla_queue.db.precompiled import fetch
from sqla_queue.schema.columns import JobColumns, per_model

BATCH = 1_000
# Workers of different versions run side by side. Older ones take this lock alone, and no others.
_LOCK = "admission"
_NO_END = 2**63 - 1


class Signal(NamedTuple):
    transaction: int
    id: int
    job_id: int | None
    serial_key: str | None
    sleeper_id: int | None
    is_parent: bool
    is_ours: bool
    """Whether this transaction holds the locks of its key and parent, and so may act on it."""


@dataclass(frozen=True)
class Position:
    horizon: int = 0
    """No signal has been read of this transaction, nor of any later one."""
    unfinished: Mapping[int, int] = field(default_factory=dict)
    """Earlier transactions that may have unread signals, each with the last id that was read."""
    has_caught_up: bool = False
    """Until it has, reads include the transactions that seem to be in the future.

    Those are the reader's own, and another server's in a database that was restored from a dump.
    """
    left: frozenset[int] = frozenset()
    """On a node of Citus, the signals that have been read and are still in the table."""

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters of `unread()`."""
        earlier = sorted(self.unfinished)
        return {
            "unread_first": [*earlier, self.horizon],
            "unread_after": [self.unfinished[each] for each in earlier],
            "unread_last": earlier if self.has_caught_up else [*earlier, _NO_END],
            "unread_except": self.left,
        }

    def passing(self, left: Iterable[int], *, instead_of: Iterable[int]) -> Self:
        return replace(self, left=self.left.difference(instead_of).union(left))

    def after(self, snapshot: str | None, stopped_at: tuple[int, int] | None = None) -> Self:
        """The position after a read under `snapshot`.

        If the read reached its limit, `stopped_at` is its last signal's transaction and id.
        """
        if snapshot is None:
            transaction, last = stopped_at or (-1, 0)
            return type(self)(transaction + 1, {transaction: last} if last else {}, left=self.left)
        _, end, listed = snapshot.split(":")
        running = {int(each) for each in listed.split(",") if each}
        if not stopped_at and int(end) < self.horizon:  # as after a failover
            return type(self)()
        reached = stopped_at[0] if stopped_at else int(end)
        unfinished = {
            each: last
            for each, last in self.unfinished.items()
            if each in running or each > reached
        }
        unfinished |= {each: 0 for each in running if self.horizon <= each < reached}
        if not stopped_at:
            return type(self)(reached, unfinished, has_caught_up=True)
        unfinished[reached] = stopped_at[1]
        return type(self)(max(self.horizon, reached + 1), unfinished, self.has_caught_up)


def unread(c: JobColumns, limit: int) -> AnySelect:
    """Select the first signals after a `Position`, or without its parameters from the start."""
    signal, bounds = c.signals.c, dict.fromkeys(("first", "after", "last"), BigInteger())
    spans = unnest("unread", bounds, Position().parameters)
    end = cast(cast(func.pg_snapshot_xmax(func.pg_current_snapshot()), Text), BigInteger)
    order = (signal.transaction_id, signal.id)
    in_span = (
        select(*order, signal.job_id, signal.serial_key, signal.sleeper_id)
        .where(tuple_(*order) > tuple_(spans.c.first, func.coalesce(spans.c.after, constant(0))))
        .where(signal.transaction_id <= func.coalesce(spans.c.last, end - constant(1)))
        .where(signal.id != all_(array("unread_except", BigInteger(), Position().parameters)))
        .order_by(*order)
        .limit(constant(limit))
        .correlate(spans)
        .lateral("_in_span")
    )
    return select(in_span).select_from(spans.join(in_span, true())).limit(constant(limit))


def take(
    connection: Connection, c: JobColumns, which: Position | list[int], *, as_worker: bool
) -> tuple[str | None, list[Signal]] | None:
    """Read a batch of unread signals, or those with the given ids, and try to lock what they name.

    The signals come with the snapshot that they were read under, except on a node. Workers take
    turns, so that they don't repeat each other's work, and the answer is `None` during another's.
    """
    parameters = which.parameters if isinstance(which, Position) else {"chosen_id": which}
    on_node = is_distributed(connection, c.signals)
    statement = _take(c, isinstance(which, Position), as_worker, on_node)
    rows = fetch(connection, statement, parameters)
    snapshot, has_turn, *_ = rows[0]
    return (snapshot, [Signal._make(row[2:]) for row in rows if row[2]]) if has_turn else None


@per_model
def _take(c: JobColumns, is_unread: bool, as_worker: bool, on_node: bool) -> AnySelect:
    has_turn = locks.trying(c, _LOCK, shared=True)
    if as_worker:
        has_turn = and_(has_turn, locks.trying(c, "releasing"))
    snapshot = cast(null() if on_node else func.pg_current_snapshot(), Text)
    state = select(snapshot.label("snapshot"), has_turn.label("has_turn")).cte("_state")
    row = c.signals.c
    named = (row.job_id, row.serial_key, row.sleeper_id)
    chosen = select(row.transaction_id, row.id, *named).where(_is_chosen(c))
    batch = (unread(c, BATCH) if is_unread else chosen).subquery("_batch")
    child = select(true()).where(c.dependencies.c.parent_id == batch.c.job_id).limit(constant(1))
    # Others cannot see yet that this transaction ended a job, and may still give that job children.
    own = cast(cast(func.pg_current_xact_id_if_assigned(), Text), BigInteger)
    may_be_own = (false() if as_worker else true()) if on_node else batch.c.transaction_id == own
    is_own = and_(may_be_own, batch.c.job_id.is_not(None))
    is_parent = or_(is_own, child.scalar_subquery()).is_(true()).label("is_parent")
    signals = select(batch, is_parent).where(state.c.has_turn).offset(constant(0))
    read = signals.correlate(state).lateral("_read")
    key, parent = read.c.serial_key, case((read.c.is_parent, cast(read.c.job_id, Text)))
    is_ours = and_(*(locks.trying_on(c, name).is_not(false()) for name in (key, parent)))
    return select(state, read, is_ours).outerjoin_from(state, read, true())


def peek(connection: Connection, c: JobColumns, position: Position) -> list[tuple[str, int]] | None:
    """The key and job of each unread signal, or `None` if there are too many."""
    rows = fetch(connection, _peek(c), position.parameters)
    return None if len(rows) == BATCH else [(key, job or 0) for *_, job, key, _ in rows]


@per_model
def _peek(c: JobColumns) -> AnySelect:
    return unread(c, BATCH)


def delete(connection: Connection, c: JobColumns, ids: list[int]) -> set[int]:
    """Delete signals, except those that somebody has locked. Return which were deleted."""
    return {row[0] for row in fetch(connection, _delete(c), {"chosen_id": ids})} if ids else set()


@per_model
def _delete(c: JobColumns) -> Executable:
    return locks.delete_unlocked(c.signals, _is_chosen(c)).returning(c.signals.c.id)


def _is_chosen(c: JobColumns) -> Condition:
    return c.signals.c.id == any_(array("chosen_id", BigInteger(), {}))
