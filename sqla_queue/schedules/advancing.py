"""Enqueueing the owed ticks of stored schedules, and moving each on to its next.

Both happen under the row's lock in one transaction, so a tick is enqueued once. A row that is
locked, by another worker or by the application, is skipped. One whose job is refused keeps its
tick, and only its `due_at` moves, to when it is tried again.
"""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    DateTime,
    FromClause,
    Text,
    Update,
    any_,
    bindparam,
    cast,
    func,
    select,
    update,
)
from sqlalchemy.types import UserDefinedType

from sqla_queue.codec import jsonb
from sqla_queue.codec.failures import Failure
from sqla_queue.db.citus import as_subquery, hold_in_place
from sqla_queue.db.expressions import AnyRow, AnySelect, constant, epoch, json_text
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.savepoints import savepoint
from sqla_queue.internals.expressions import system_column
from sqla_queue.jobs.multirow import MOST_BYTES, MOST_ROWS
from sqla_queue.schedules import runs
from sqla_queue.schedules.options import with_options
from sqla_queue.schedules.stored import timing_of
from sqla_queue.schedules.ticks import NO_TIME, Tick, enqueue_ticks, is_own_fault
from sqla_queue.schedules.timing import CATCH_UP
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.task import Enqueueable

_TIME = DateTime(timezone=True)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SOONEST_RETRY = timedelta(seconds=1)
_LONGEST_NARROWING = 0.2
_LONGEST_PLANNING = 0.2


class Batch:
    """One transaction's work on the due schedules of one task."""

    def __init__(
        self,
        connection: Connection,
        task: Enqueueable[...],
        now: datetime,
        ahead: timedelta = NO_TIME,
    ) -> None:
        self._connection = connection
        self._columns = task._template.columns
        self._now = now
        self._ahead = ahead
        # Many schedules tend to have their options, or their timing and their tick, in common.
        self._task_with = cache(partial(with_options, task))
        self._advance = cache(self._advanced)
        self._stop_at = math.inf
        self.has_more = False
        """Whether due schedules may be left that nobody has locked."""

    def run(self, task_name: str, due_from: datetime) -> list[tuple[str, Exception]]:
        """Tick the schedules that came due from then on, and return the names that were refused."""
        bounds = {"wanted_task": task_name, "due_from": due_from, "due_by": self._now}
        hold_in_place(self._connection, self._columns.schedules)
        rows = self._connection.execute(_lock_due(self._columns), bounds).all()
        self.has_more = len(rows) == MOST_ROWS or bool(rows and rows[-1].size >= MOST_BYTES)
        refused = []
        # Those that were refused last time go apart, so that they cost the others nothing.
        for was_refused in (False, True):
            some = [row for row in rows if row[-1] is was_refused]
            refused += narrow(some, self._attempt, is_own_fault)
        self._put_off(refused)
        return [(row.name, error) for row, error in refused]

    def _attempt(self, rows: list[AnyRow]) -> None:
        # Finding thousands of refused rows takes long, so other tasks get a turn in between.
        if time.monotonic() > self._stop_at:
            self.has_more = True
            return
        try:
            with savepoint(self._connection):
                self._tick(rows)
        except Exception:
            if len(rows) == 1:
                self._stop_at = min(self._stop_at, time.monotonic() + _LONGEST_NARROWING)
            raise

    def _tick(self, rows: Sequence[AnyRow]) -> None:
        ticks: list[Tick] = []
        planned: dict[str, tuple[str | None, str, slice]] = {}
        stop_at = time.monotonic() + _LONGEST_PLANNING
        for address, options, payload, headers, *timing, _, _, _ in rows:
            # After downtime, each row may owe many ticks.
            if len(ticks) >= MOST_ROWS or (planned and time.monotonic() > stop_at):
                self.has_more = True
                break
            task, (owed, last, upcoming) = self._task_with(options), self._advance(*timing)
            planned[address] = last, upcoming, slice(len(ticks), len(ticks) + len(owed))
            for at in owed:
                ticks.append(Tick(task, at, payload, headers))
        jobs = enqueue_ticks(self._connection, self._columns, ticks, self._ahead)
        moves = {
            address: (last, upcoming, ",".join(map(str, runs.latest_first(jobs[own]))))
            for address, (last, upcoming, own) in planned.items()
        }
        parameters = {"moves": jsonb.encoder.encode(moves).decode()}
        self._connection.execute(_move_on(self._columns), parameters)

    def _advanced(
        self, cron: str | None, timezone: str | None, every: float | None, tick: int, since: int
    ) -> tuple[list[datetime], str | None, str]:
        """The owed ticks, and the row's new last and next ticks as text."""
        timing = timing_of(cron, timezone, every, anchor=_from_microseconds(tick))
        owed, upcoming = timing.advance(_from_microseconds(since), self._now)
        return owed, owed[-1].isoformat() if owed else None, upcoming.isoformat()

    def _put_off(self, refused: Sequence[tuple[AnyRow, Exception]]) -> None:
        """The longer a tick has been refused, the less often it is tried."""
        changes = []
        for row, error in refused:
            lateness = self._now - _from_microseconds(row.tick)
            again = self._now + min(max(lateness / 4, _SOONEST_RETRY), CATCH_UP / 2)
            changes.append(
                {"of": row.name, "due_at": again, "last_error": Failure.of(error).message}
            )
        if changes:
            schedules = self._columns.schedules
            named = schedules.c.name == bindparam("of")
            self._connection.execute(update(schedules).where(named), changes)


class _Address(UserDefinedType[str]):
    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "tid"


def _microseconds(moment: Any) -> Any:
    """Whole numbers are cheaper to read and to compare than times, and have no time zone."""
    return cast(func.round(epoch(moment) * constant(1_000_000)), BigInteger)


def _from_microseconds(count: int) -> datetime:
    return _EPOCH + timedelta(microseconds=count)


@per_model
def _lock_due(c: JobColumns) -> AnySelect:
    """The first due schedules of a task, as many as make a statement of modest size."""
    row = c.schedules.c
    due = row.due_at.between(bindparam("due_from", type_=_TIME), bindparam("due_by", type_=_TIME))
    picked = (
        select(c.schedules, system_column(c.schedules, "ctid").label("address"))
        .where(row.task == bindparam("wanted_task"), due)
        .order_by(row.due_at)
        .limit(constant(MOST_ROWS))
        .with_for_update(skip_locked=True)
        .subquery("_picked")
    )
    own_size = func.pg_column_size(picked.c.payload)
    size = func.sum(own_size).over(rows=(None, 0))
    sized = select(picked, size.label("size"), (size - own_size).label("before")).subquery("_sized")
    return _describe(sized)


def _describe(sized: FromClause) -> AnySelect:
    row = sized.c
    # A schedule that was changed while a worker ticked it may have that very tick as its next.
    since = func.greatest(_microseconds(row.next_tick) - constant(1), _microseconds(row.last_tick))
    return select(
        *(cast(each, Text) for each in (row.address, row.options, row.payload, row.headers)),
        *(row.cron, row.timezone, row.every, _microseconds(row.next_tick).label("tick"), since),
        *(row.name, row.size, row.last_error.is_not(None)),
    ).where(row.before < constant(MOST_BYTES))


@per_model
def _move_on(c: JobColumns) -> Update:
    """`moves` is JSON with each address's last and next tick, and the ids of its new jobs.

    As a join, stale statistics could have the planner compare every row with every move.
    """
    address = system_column(c.schedules, "ctid")
    moves = select(json_text("moves")).scalar_subquery()
    keys = func.jsonb_object_keys(json_text("moves")).column_valued("key")
    addresses = select(cast(keys, _Address())).scalar_subquery()
    *times, ids = (
        func.jsonb_extract_path_text(moves, cast(address, Text), constant(index)) for index in "012"
    )
    last, upcoming = (as_subquery(cast(each, _TIME)) for each in times)
    job_ids = cast(func.string_to_array(ids, constant(",")), c.schedules.c.job_ids.type)
    return (
        update(c.schedules)
        .where(address == any_(func.array(addresses)))
        .values(
            last_tick=func.coalesce(last, c.schedules.c.last_tick),
            next_tick=upcoming,
            due_at=upcoming,
            last_error=None,
            job_ids=runs.with_earlier(c, job_ids),
        )
    )
