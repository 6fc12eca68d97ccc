"""Keeping `claim()` quick while vacuum is held back, as it is behind an old snapshot.

A claim normally reads the claim index from its start, which makes its order exact. Once that means
passing many finished rows, a process remembers where each lane begins, and resumes there.

Rows may appear before those marks or in new lanes. So the whole index is still read whenever a
resumed claim finds nothing, and at intervals in proportion to the cost.
"""

import math
import time
from datetime import timedelta
from typing import Any

from sqlalchemy import CTE, BigInteger, Connection, DateTime, select, true, tuple_

from sqla_queue.db.arrays import unnest
from sqla_queue.db.explain import plan_nodes
from sqla_queue.db.expressions import NOW, AnySelect, constant
from sqla_queue.db.keys import key_parameters, key_types, keys_in
from sqla_queue.jobs.lanes import first_row, lane_heads
from sqla_queue.schema.columns import QueueColumns, per_model

_SLOW = 0.002
"""Seconds. While any claim is quicker than this, the index needs no look."""
_GAUGE_EVERY = 1.0
_MANY_BLOCKS = 500
_BLOCKS_FOR_A_LANE = 10
_MOST_LANES = 1_000
_ADVANCE_EVERY = 0.1
_SPACING = 30
"""The time between two readings of the whole index, as a multiple of what one takes."""
_LATE = timedelta(seconds=0.25)
"""Marks stay this far behind the present, as a row is due from before its commit."""


class Resumption:
    """For one table in one process. Threads may race on it, at worst repeating a look."""

    def __init__(self, c: QueueColumns) -> None:
        self._columns = c
        self._marks: dict[int, tuple[Any, ...]] = {}
        """The due time and key at which each lane resumes. Empty unless claims are resumed."""
        self._quickest = math.inf
        self._usual = 0.0
        """What claims took when the index was last found clear, as on a busy or distant server."""
        self._gauge_at = time.monotonic() + _GAUGE_EVERY
        self._read_whole_at = self._advance_at = 0.0

    def took(self, seconds: float) -> None:
        """Note the time of a claim that read from the start."""
        self._quickest = min(self._quickest, seconds)

    def parameters(self, connection: Connection) -> dict[str, Any] | None:
        """Those of `heads_at_marks()`, or `None` if this claim is to read from the start."""
        now = time.monotonic()
        if now >= (self._read_whole_at if self._marks else self._gauge_at):
            self._read_whole(connection)
            return None
        if self._marks and now >= self._advance_at:
            self._advance_at = now + _ADVANCE_EVERY
            self._advance(connection, _next_heads(self._columns))
        return self._given() if self._marks else None

    def _read_whole(self, connection: Connection) -> None:
        if (now := time.monotonic()) >= self._gauge_at:
            quickest, self._quickest = self._quickest, math.inf
            self._gauge_at = now + _GAUGE_EVERY
            is_slow = max(_SLOW, 2 * self._usual) < quickest < math.inf
            self._usual = min(self._usual, quickest)
            if not (is_slow or self._marks):
                return
            if not self._is_cluttered(connection):
                self._marks, self._usual = {}, quickest if is_slow else 0.0
                return
            self._gauge_at += _SPACING * (time.monotonic() - now)
        started = time.monotonic()
        self._advance(connection, _all_heads(self._columns))
        self._read_whole_at = started + _SPACING * (time.monotonic() - started)

    def _is_cluttered(self, connection: Connection) -> bool:
        """This goes by blocks, so that a busy machine alone never loosens the order of claims."""
        nodes = plan_nodes(connection, _all_heads(self._columns), analyze=True)
        lanes = nodes[0]["Actual Rows"]
        blocks = max(n.get("Shared Hit Blocks", 0) + n.get("Shared Read Blocks", 0) for n in nodes)
        return bool(lanes < _MOST_LANES and blocks > _MANY_BLOCKS + lanes * _BLOCKS_FOR_A_LANE)

    def _advance(self, connection: Connection, heads: AnySelect) -> None:
        latest = connection.execute(select(NOW)).scalar_one() - _LATE
        # A lane that is empty now is still remembered, as it is likely to be used again.
        known = self._marks if len(self._marks) < _MOST_LANES else {}
        marks = {lane: (latest, *key) for lane, (_, *key) in known.items()}
        for lane, run_at, *key in connection.execute(heads, self._given()):
            marks[lane] = (min(run_at or latest, latest), *key)
        self._marks = marks

    def _given(self) -> dict[str, Any]:
        marks = self._marks
        keys = key_parameters("marks", self._columns, [mark[1:] for mark in marks.values()])
        return keys | {"marks_lane_id": list(marks), "marks_run_at": [m[0] for m in marks.values()]}


def heads_at_marks(c: QueueColumns) -> CTE:
    """The first row of each remembered lane, from its mark on."""
    due = DateTime(timezone=True)
    marks = unnest("marks", {"lane_id": BigInteger(), "run_at": due, **key_types(c)})
    is_from_mark = tuple_(c.run_at, *c.keys) >= tuple_(marks.c.run_at, *keys_in(c, marks))
    first = first_row(c).where(c.lane_id == marks.c.lane_id, is_from_mark)
    head = first.correlate(marks).lateral("_at_mark")
    return select(head).select_from(marks.join(head, true())).cte("_resumed")


@per_model
def _next_heads(c: QueueColumns) -> AnySelect:
    return _positions(c, heads_at_marks(c))


@per_model
def _all_heads(c: QueueColumns) -> AnySelect:
    return _positions(c, lane_heads(c)).limit(constant(_MOST_LANES))


def _positions(c: QueueColumns, heads: CTE) -> AnySelect:
    return select(heads.c.lane_id, heads.c.run_at, *keys_in(c, heads))
