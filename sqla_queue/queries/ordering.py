"""The order in which jobs are listed, and the cursors that name a place in it.

Whole numbers count up, so the highest key is the newest. Other keys, such as UUIDs, say nothing of
age, so those rows are sorted by when they were enqueued. An index for that would slow every write
to the table, so it is left to the application. Without it, too many rows to sort are listed by key.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, Table, cast, func, select

from sqla_queue.db.explain import plan_nodes
from sqla_queue.db.expressions import constant, has_status
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.queries.parsing import key_as_text, key_from_text, value_from_text
from sqla_queue.queries.records import JobRecord
from sqla_queue.queries.sampling import sample_of
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.status import Status

SORTED_UP_TO = 1_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME_AND_KEY = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)_(.*)", re.DOTALL)

Position = tuple[Any, ...]
"""A row's values of `Order.columns()`."""


@dataclass(frozen=True)
class Order:
    c: QueueColumns
    is_by_time: bool
    needs_sorting: bool = False
    """No index has the rows in this order."""

    @property
    def is_newest_first(self) -> bool:
        return self.is_by_time or _counts_up(self.c)

    def columns(self, table: Table) -> list[ColumnElement[Any]]:
        """What rows are sorted by, highest first. It ends with the key."""
        keys, time = [table.c[key.key] for key in self.c.keys], self.c.enqueued_at
        # A row that plain SQL has queued may have no time.
        known = func.coalesce(time, cast(constant("epoch"), time.type)).label("known_time")
        return [known, *keys] if self.is_by_time else [*keys]

    def position_of(self, job: JobRecord) -> Position:
        key = tuple(job.columns[each.key] for each in self.c.keys)
        return (job.enqueued_at or _EPOCH, *key) if self.is_by_time else key

    def cursor(self, at: Position) -> str:
        key = key_as_text(at[-len(self.c.keys) :] if len(self.c.keys) > 1 else at[-1])
        return f"{at[0].astimezone(UTC):%Y%m%dT%H%M%S.%fZ}_{key}" if self.is_by_time else key


def order_for(
    connection: Connection, c: QueueColumns, indexed: Status | None, cursor: str | None
) -> tuple[Order, Position | None]:
    """The order of a listing, and where `cursor` stands in it. A cursor keeps to its own order."""
    by_key, parts = Order(c, is_by_time=False), _TIME_AND_KEY.fullmatch(cursor or "")
    if _counts_up(c) or (cursor is not None and not parts):
        return by_key, None if cursor is None else key_from_text(c, cursor)
    by_time = Order(c, is_by_time=True, needs_sorting=not _has_time_index(connection, c))
    if parts:
        return by_time, (value_from_text(c.enqueued_at, parts[1]), *key_from_text(c, parts[2]))
    is_too_slow = by_time.needs_sorting and not _are_few(connection, c, indexed)
    return by_key if is_too_slow else by_time, None


def _has_time_index(connection: Connection, c: QueueColumns) -> bool:
    first = select(*c.keys).order_by(*Order(c, is_by_time=True).columns(c.table)).limit(constant(1))
    with steered(connection, FRESH_PLANS):
        kinds = {node["Node Type"] for node in plan_nodes(connection, first)}
    return "Sort" not in kinds and any(kind.startswith("Index") for kind in kinds)


def _counts_up(c: QueueColumns) -> bool:
    return len(c.keys) == 1 and isinstance(c.keys[0].type, Integer)


def _are_few(connection: Connection, c: QueueColumns, indexed: Status | None) -> bool:
    if not sample_of(connection, c.table, whole_up_to=SORTED_UP_TO).is_partial:
        return True
    if indexed is None:
        return False
    # Rows that are found through an index cost several times as much each.
    beyond = select(c.status).where(has_status(c, indexed)).offset(constant(SORTED_UP_TO // 10))
    return connection.execute(beyond.limit(constant(1))).first() is None
