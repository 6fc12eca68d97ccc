"""Pages of jobs, newest first, from the live table and history together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, Tuple, func, literal, select, tuple_

from sqla_queue import options as check
from sqla_queue.db.expressions import AnySelect, constant, has_status
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.jobs.large_arguments import size_left_out
from sqla_queue.queries import filters
from sqla_queue.queries.filters import JobFilter
from sqla_queue.queries.ordering import Order, Position, order_for
from sqla_queue.queries.records import JobRecord, record_of
from sqla_queue.queries.stored_json import whole_rows
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.status import Status

SEARCHED = 100_000
"""The most rows of each table that one call looks through."""

_ROW_BYTES = 100
"""In a search of arguments, so many bytes of them count as one more row."""
_IN_HISTORY = (Status.DONE, Status.CANCELLED)
_INDEXED = (Status.PENDING, Status.PROCESSING, Status.DEAD)


@dataclass(frozen=True)
class JobPage:
    jobs: list[JobRecord]
    next_cursor: str | None
    """Pass it as `cursor=` to go on. `None` once every job has been looked at."""
    is_cut_short: bool
    """The search stopped before the page was full, so older jobs may match too."""
    searched_back_to: datetime | None = None
    """If it was cut short, when the last job that it looked at was enqueued."""
    is_newest_first: bool = True
    """If not, the keys say nothing of age, and there were too many rows to sort by time."""

    def __iter__(self) -> Iterator[JobRecord]:
        return iter(self.jobs)


def find(
    connection: Connection, c: QueueColumns, wanted: JobFilter, limit: int, cursor: str | None
) -> JobPage:
    limit, status = check.count(limit, "limit"), filters.status_of(wanted)
    order, ceiling = order_for(connection, c, status if status in _INDEXED else None, cursor)
    searches = [_Search(c, table, wanted, order, ceiling) for table in _tables(c, status)]
    with steered(connection, FRESH_PLANS):
        floors = {floor: search for search in searches if (floor := search.floor(connection))}
        floor = max(floors, default=None)
        # History is read last, so a job that finishes between the two reads is still found, and its
        # later state wins.
        found = {
            job.id: job for search in searches for job in search.run(connection, floor, limit + 1)
        }
        jobs, back_to = list(found.values()), None
        is_cut_short = floor is not None and len(jobs) < limit
        if floor and is_cut_short and order.is_newest_first:
            back_to = floors[floor].enqueued_at(connection, floor)
    if len(searches) > 1:
        jobs.sort(key=lambda job: job.id, reverse=True)
    last = order.position_of(jobs[limit - 1]) if len(jobs) > limit else floor
    next_cursor = None if last is None else order.cursor(last)
    return JobPage(jobs[:limit], next_cursor, is_cut_short, back_to, order.is_newest_first)


def ids(connection: Connection, c: QueueColumns, wanted: JobFilter) -> list[Any]:
    keys = select(*c.keys).where(*filters.conditions(c, c.table, wanted)).order_by(*c.keys)
    return [row[0] if len(row) == 1 else tuple(row) for row in connection.execute(keys)]


def _tables(c: QueueColumns, status: Status | None) -> list[Table]:
    finished = c.finished_table
    if status is None and finished is not c.table:
        return [c.table, finished]
    return [finished if status in _IN_HISTORY else c.table]


class _Search:
    """The search of one table, among the rows that come after `ceiling`."""

    def __init__(
        self,
        c: QueueColumns,
        table: Table,
        wanted: JobFilter,
        order: Order,
        ceiling: Position | None,
    ) -> None:
        self._columns, self._table, self._wanted, self._order = c, table, wanted, order
        self._where, status = filters.conditions(c, table, wanted), filters.status_of(wanted)
        self._keys, self._rank = [table.c[key.key] for key in c.keys], order.columns(table)
        self._descending = [each.desc() for each in self._rank]
        self._below = [] if ceiling is None else [tuple_(*self._rank) < _bound(self._rank, ceiling)]
        self._indexed = [has_status(c, status)] if status and status in _INDEXED else []

    def floor(self, connection: Connection) -> Position | None:
        """The last row that this call may look at, or `None` if it may look at all that remain.

        A filter that matches little would read the whole table, so a call stops after `SEARCHED`
        rows.
        """
        rows = select(*self._rank).where(*self._below, *self._indexed).order_by(*self._descending)
        by_rows = rows.offset(constant(SEARCHED - 1))
        if self._wanted.get("argument") is not None:
            if self._indexed and not _first_of_several(connection, by_rows):
                rows = rows.order_by(None).offset(constant(0))  # as for `few` in `run()`
            return _first_of_several(connection, self._beyond_bytes(rows))
        if self._wanted.get("flow") is not None or self._order.needs_sorting:
            return None  # a flow is found by its keys, and sorting reads every row anyway
        return _first_of_several(connection, by_rows)

    def run(self, connection: Connection, floor: Position | None, limit: int) -> list[JobRecord]:
        whole = whole_rows(self._columns, self._table)
        rows = whole.where(*self._below, *self._where)
        if floor is not None:
            rows = rows.where(tuple_(*self._rank) >= _bound(self._rank, floor))
        if self._order.needs_sorting or (floor is None and self._indexed):
            # Without a floor, few jobs have this status. Sorting them all is cheaper than walking
            # the primary key in search of them, and OFFSET 0 keeps the planner from doing that.
            few = rows.with_only_columns(*self._rank).offset(constant(0)).subquery("few")
            top = select(*list(few.c)[-len(self._keys) :]).order_by(*(e.desc() for e in few.c))
            rows = whole.where(tuple_(*self._keys).in_(top.limit(limit)))
        found = connection.execute(rows.order_by(*self._descending).limit(limit)).mappings()
        return [record_of(self._columns, row) for row in found]

    def enqueued_at(self, connection: Connection, at: Position) -> datetime | None:
        is_there = tuple_(*self._keys) == _bound(self._keys, at[-len(self._keys) :])
        time = self._table.c[self._columns.enqueued_at.key]
        return connection.scalars(select(time).where(is_there)).first()

    def _beyond_bytes(self, rows: AnySelect) -> AnySelect:
        """Large arguments take long to search, so a call looks through fewer of them."""
        searched = filters.searched_columns(self._columns, self._table)
        sizes: list[ColumnElement[int]] = (
            [size_left_out(searched[0])] if self._columns.as_jobs else []
        )
        sizes += (func.coalesce(func.pg_column_size(each), constant(0)) for each in searched)
        own = rows.add_columns(sum(sizes, constant(_ROW_BYTES))).limit(constant(SEARCHED + 1))
        *rank, size = own.subquery().c
        descending = [each.desc() for each in rank]
        running = func.sum(size).over(order_by=descending, rows=(None, 0))
        *rank, so_far = select(*rank, running).subquery().c
        return select(*rank).where(so_far >= constant(SEARCHED * _ROW_BYTES))


def _first_of_several(connection: Connection, rows: AnySelect) -> Position | None:
    found = connection.execute(rows.limit(constant(2))).all()
    return tuple(found[0]) if len(found) == 2 else None


def _bound(columns: Sequence[Any], values: Position) -> Tuple:
    return tuple_(*(literal(v, column.type) for v, column in zip(values, columns, strict=True)))
