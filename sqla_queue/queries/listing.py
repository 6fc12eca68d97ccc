"""Pages of jobs, highest key first, from the live table and history together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, Tuple, literal, select, tuple_

from sqla_queue import options as check
from sqla_queue.db.expressions import Condition, constant, has_status
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.queries import filters
from sqla_queue.queries.filters import JobFilter
from sqla_queue.queries.parsing import key_as_text, key_from_text
from sqla_queue.queries.records import JobRecord, record_of
from sqla_queue.queries.stored_json import whole_rows
from sqla_queue.schema.columns import Key, QueueColumns
from sqla_queue.status import Status

SEARCHED = 100_000
"""The most rows of each table that one call looks through."""

_IN_HISTORY = (Status.DONE, Status.CANCELLED)
_INDEXED = (Status.PENDING, Status.PROCESSING, Status.DEAD)


@dataclass(frozen=True)
class JobPage:
    jobs: list[JobRecord]
    next_cursor: str | None
    """Pass it as `cursor=` to go on. `None` once every job has been looked at."""
    is_cut_short: bool
    """The search stopped before the page was full, so older jobs may match too."""

    def __iter__(self) -> Iterator[JobRecord]:
        return iter(self.jobs)


def find(
    connection: Connection, c: QueueColumns, wanted: JobFilter, limit: int, cursor: str | None
) -> JobPage:
    limit, status = check.count(limit, "limit"), filters.status_of(wanted)
    ceiling = None if cursor is None else key_from_text(c, cursor)
    searches = [
        _Search(c, table, status, ceiling, filters.conditions(c, table, wanted))
        for table in _tables(c, status)
    ]
    with steered(connection, FRESH_PLANS):
        floors = [floor for search in searches if (floor := search.floor(connection))]
        floor = max(floors, default=None)
        # History is read last, so a job that finishes between the two reads is still found, and its
        # later state wins.
        found = {
            job.id: job for search in searches for job in search.run(connection, floor, limit + 1)
        }
    jobs = list(found.values())
    if len(searches) > 1:
        jobs.sort(key=lambda job: job.id, reverse=True)
    if len(jobs) > limit:
        return JobPage(jobs[:limit], key_as_text(jobs[limit - 1].id), is_cut_short=False)
    if floor is None:
        return JobPage(jobs, None, is_cut_short=False)
    return JobPage(jobs, key_as_text(floor if len(floor) > 1 else floor[0]), len(jobs) < limit)


def ids(connection: Connection, c: QueueColumns, wanted: JobFilter) -> list[Any]:
    keys = select(*c.keys).where(*filters.conditions(c, c.table, wanted)).order_by(*c.keys)
    return [row[0] if len(row) == 1 else tuple(row) for row in connection.execute(keys)]


def _tables(c: QueueColumns, status: Status | None) -> list[Table]:
    finished = c.finished_table
    if status is None and finished is not c.table:
        return [c.table, finished]
    return [finished if status in _IN_HISTORY else c.table]


class _Search:
    """The search of one table, among the keys below `ceiling`."""

    def __init__(
        self,
        c: QueueColumns,
        table: Table,
        status: Status | None,
        ceiling: Key | None,
        where: Sequence[Condition],
    ) -> None:
        self._columns, self._table, self._where = c, table, where
        self._keys = [table.c[key.key] for key in c.keys]
        self._order = [key.desc() for key in self._keys]
        self._below = [] if ceiling is None else [tuple_(*self._keys) < self._bound(ceiling)]
        self._indexed = [has_status(c, status)] if status and status in _INDEXED else []

    def floor(self, connection: Connection) -> Key | None:
        """The lowest key that this call may look at, or `None` if it may look at all that remain.

        A filter that matches little would read the whole table, so a call stops after `SEARCHED`
        rows.
        """
        keys = select(*self._keys).where(*self._below, *self._indexed).order_by(*self._order)
        last = connection.execute(keys.offset(constant(SEARCHED - 1)).limit(constant(2))).all()
        return tuple(last[0]) if len(last) == 2 else None

    def run(self, connection: Connection, floor: Key | None, limit: int) -> list[JobRecord]:
        whole = whole_rows(self._columns, self._table)
        rows = whole.where(*self._below, *self._where)
        if floor is not None:
            rows = rows.where(tuple_(*self._keys) >= self._bound(floor))
        elif self._indexed:
            # Without a floor, few jobs have this status. Sorting them all is cheaper than walking
            # the primary key in search of them, and OFFSET 0 keeps the planner from doing that.
            few = rows.with_only_columns(*self._keys).offset(constant(0)).subquery("few")
            top = select(few).order_by(*(key.desc() for key in few.c)).limit(limit)
            rows = whole.where(tuple_(*self._keys).in_(top))
        found = connection.execute(rows.order_by(*self._order).limit(limit)).mappings()
        return [record_of(self._columns, row) for row in found]

    def _bound(self, key: Key) -> Tuple:
        parts = (literal(part, column.type) for part, column in zip(key, self._keys, strict=True))
        return tuple_(*parts)
