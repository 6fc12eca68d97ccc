"""How many unfinished and dead jobs each named queue has.

Each status is counted through its index, up to `EXACT_UP_TO` jobs. Beyond that, a sample of the
table gives the large numbers, and the small ones are still counted: ten due jobs never vanish
among a million that are scheduled.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any

from sqlalchemy import Connection, FromClause, case, func, select, true, union_all

from sqla_queue.db import registry
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    has_status,
    still_has_status,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.jobs import lanes, pause
from sqla_queue.queries.filters import DUE, SCHEDULED, own_rows
from sqla_queue.queries.sampling import sample_of
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.status import Status

EXACT_UP_TO = 250_000
MOST_LANES = 2_000
_FIRST_PART = 20
"""One in so many of `EXACT_UP_TO` jobs are counted whatever the sample says."""

LIVE_STATES = (DUE, SCHEDULED, "waiting", "processing", "dead")
_Tally = dict[tuple[str, str], int]
"""Jobs by queue and state."""


@dataclass(frozen=True)
class QueueDepth:
    queue: str
    due: int = 0
    scheduled: int = 0
    """Pending, but for later: delayed, or backing off after an error."""
    waiting: int = 0
    processing: int = 0
    dead: int = 0
    lag: float | None = None
    """Seconds for which the oldest due job has been due."""
    is_paused: bool = False
    estimated: frozenset[str] = field(default_factory=frozenset)
    """The names of the counts that are estimates."""


def depths(connection: Connection, c: QueueColumns, *, exact: bool = False) -> list[QueueDepth]:
    """The depth of each named queue that has live jobs or is paused, sorted by name."""
    census = _Census(connection, c, None if exact else EXACT_UP_TO)
    with steered(connection, FRESH_PLANS):
        for status in (Status.WAITING, Status.PENDING, Status.PROCESSING, Status.DEAD):
            census.count(status)
    paused = {entry.name for entry in connection.execute(registry.entries(c, registry.Kind.PAUSE))}
    now = connection.execute(select(NOW)).scalar_one()
    ages = {queue: max(0.0, (now - due).total_seconds()) for queue, due in census.oldest.items()}
    return [
        QueueDepth(
            queue,
            **{state: census.jobs.get((queue, state), 0) for state in LIVE_STATES},
            lag=ages.get(queue),
            is_paused=bool(paused & {queue, pause.ALL_QUEUES}),
            estimated=frozenset(census.estimated[queue] | census.estimated_everywhere),
        )
        for queue in sorted({queue for queue, _ in census.jobs} | paused - {pause.ALL_QUEUES})
    ]


class _Census:
    """Counts jobs by queue and state: exactly up to `most` for a status, and by sample beyond."""

    def __init__(self, connection: Connection, c: QueueColumns, most: int | None) -> None:
        self._connection, self._columns, self._most = connection, c, most
        self.jobs: _Tally = {}
        self.oldest: dict[str, datetime] = {}
        self.estimated: defaultdict[str, set[str]] = defaultdict(set)
        self.estimated_everywhere: set[str] = set()
        """States of which any queue may have a few jobs that the sample missed."""

    def count(self, status: Status) -> None:
        rows = _rows_with(self._columns, status)
        if rows is None:
            return
        # Counting to the limit is slow, and no use if the sample says that there are far more.
        counted, is_complete = self._count(rows, self._most and self._most // _FIRST_PART)
        states = (DUE, SCHEDULED) if status == Status.PENDING else (status,)
        sampled = {} if is_complete else {k: n for k, n in self._sampled.items() if k[1] in states}
        if not is_complete and sum(sampled.values()) <= 2 * EXACT_UP_TO:
            counted, is_complete = self._count(rows, self._most)
        self.jobs |= counted
        if is_complete:
            return
        guessed = {group: max(counted.get(group, 0), sampled.get(group, 0)) for group in sampled}
        self.jobs |= guessed
        if status != Status.PENDING or not self._count_small_groups(counted | guessed):
            self.estimated_everywhere.update(map(str, states))

    def _count(self, rows: Any, most: int | None) -> tuple[_Tally, bool]:
        limited = rows if most is None else rows.limit(constant(most + 1))
        tally = self._note(self._connection.execute(_grouped(limited.subquery("counted"))).all())
        return tally, most is None or sum(tally.values()) <= most

    @cached_property
    def _sampled(self) -> _Tally:
        c = self._columns
        sample = sample_of(self._connection, c.table)
        rows = _described(c, c.status.is_not(None))
        tally = self._note(sample.read(self._connection, rows, _grouped))
        return {group: jobs * sample.weight for group, jobs in tally.items()}

    def _count_small_groups(self, guessed: _Tally) -> bool:
        """Count small groups of pending jobs exactly, unless there are too many lanes for that.

        A group is one queue's due jobs, or its scheduled ones. A sample can miss a small group
        altogether, while counting it lane by lane through the claim index is cheap.
        """
        c = self._columns
        heads = select(lanes.lane_heads(c)).limit(constant(MOST_LANES + 1)).subquery("lanes")
        queue = c.queue_in(heads)
        survey = select(queue, func.count(), func.min(heads.c.run_at), NOW).group_by(queue)
        surveyed = self._connection.execute(survey).all()
        for name, _, first, now in surveyed:
            if first and first <= now and not c.mapper.inherits:
                self.oldest[name] = min(first, self.oldest.get(name, first))
        if sum(row[1] for row in surveyed) > MOST_LANES:
            return False
        ascending = sorted(guessed, key=guessed.__getitem__)
        totals = accumulate(guessed[group] for group in ascending)
        budget = EXACT_UP_TO // _FIRST_PART
        large = {group for group, total in zip(ascending, totals, strict=True) if total > budget}
        for state, is_so in ((DUE, c.run_at <= NOW), (SCHEDULED, c.run_at > NOW)):
            short = [row[0] for row in surveyed if (row[0], state) not in large]
            in_lane = _described(c, has_status(c, "pending"), lanes.same_lane(c, heads), is_so)
            each = in_lane.offset(constant(0)).correlate(heads).lateral("in_lane")
            rows = select(each).select_from(heads.join(each, true())).where(queue.in_(short))
            counted, is_complete = self._count(rows, self._most)
            for name, *_ in surveyed:
                if is_complete and (name, state) not in large:
                    self.jobs[name, state] = counted.get((name, state), 0)
                else:
                    self.jobs.setdefault((name, state), 0)
                    self.estimated[name].add(state)
        return True

    def _note(self, groups: Any) -> _Tally:
        """Tally the rows of `_grouped()`, and remember each queue's oldest due job."""
        for queue, state, _, first in groups:
            if state == DUE and first:
                self.oldest[queue] = min(first, self.oldest.get(queue, first))
        return {(queue, state): jobs for queue, state, jobs, _ in groups}


def _described(c: QueueColumns, *where: Condition, status: Status | None = None) -> AnySelect:
    """Select the queue, state and due time of each job that matches."""
    # A row that plain SQL has queued without a due time is due.
    timing = case((c.run_at > NOW, constant(SCHEDULED)), else_=constant(DUE))
    state: Any = case((has_status(c, "pending"), timing), else_=c.status)
    # Reading the status column would rule out an index-only scan.
    if status == Status.PENDING:
        state = timing
    described = (c.queue_in(c.table).label("queue"), state.label("state"))
    return select(*described, c.run_at.label("run_at")).where(*where, *own_rows(c, c.table))


def _rows_with(c: QueueColumns, status: Status) -> Any:
    if status != Status.WAITING:
        return _described(c, has_status(c, status), status=status)
    if not (jobs := c.as_jobs):
        return None
    # No one index has all waiting jobs. Those that wait for a serial key are found by that key's
    # index, and the others through the dependencies table.
    in_line = (jobs.serial_key.is_not(None), c.status != constant("dead"), has_status(c, status))
    children = select(jobs.dependencies.c.child_id).distinct().subquery("children")
    child = (looks_up(jobs.id, children.c.child_id), jobs.serial_key.is_not_distinct_from(None))
    return union_all(_described(c, *in_line), _described(c, *child, still_has_status(c, status)))


def _grouped(rows: FromClause) -> AnySelect:
    group = (rows.c.queue, rows.c.state)
    return select(*group, func.count(), func.min(rows.c.run_at)).group_by(*group)
