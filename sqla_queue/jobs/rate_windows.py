"""The recent starts under each rate limit, kept in the registry.

Every claim rewrites its window. Behind an old snapshot all versions of a row are kept, and finding
the row means passing them. So a window moves to a fresh entry now and then, and the entry under its
own name says where it is.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    Delete,
    Double,
    FromClause,
    Insert,
    Text,
    bindparam,
    cast,
    exists,
    func,
    select,
)
from sqlalchemy.dialects.postgresql import JSONB

from sqla_queue.db import registry
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, AnySelect, Condition, constant, epoch
from sqla_queue.db.keys import looks_up
from sqla_queue.db.precompiled import fetch
from sqla_queue.schema.columns import QueueColumns, per_model

_RESOLUTION = 50
_MOVES_EVERY = 100


@dataclass
class RateWindow:
    """The starts within the last `per` seconds.

    To bound the list's size, starts that fall close together are recorded at the later time.
    """

    name: str
    rate: int
    per: float
    now: float
    entry: str
    """The name of the registry entry that holds it."""
    starts: list[list[Any]]
    """Pairs of a time and a count, oldest first."""
    writes: int
    """How often that entry has been written."""

    def __post_init__(self) -> None:
        self.starts = [start for start in self.starts if start[0] > self.now - self.per]

    @property
    def room(self) -> int:
        return max(0, self.rate - sum(count for _, count in self.starts))

    @property
    def reopens_in(self) -> float:
        return float(self.starts[0][0] + self.per - self.now) if self.starts else 0.0

    def record(self, count: int, at: float) -> None:
        step = self.per / _RESOLUTION
        if self.starts and self.starts[-1][0] // step == at // step:
            count += self.starts.pop()[1]
        self.starts.append([at, count])


def read(
    connection: Connection, c: QueueColumns, rates: Mapping[str, tuple[int, float]]
) -> dict[str, RateWindow]:
    """Read the windows of these names. Each comes with its rate and period."""
    windows = {}
    for name, now, entry, data in fetch(connection, _read(c), {"windows_name": list(rates)}):
        starts, writes = (data["starts"], data.get("writes", 0)) if data else ([], 0)
        windows[name] = RateWindow(name, *rates[name], now, entry, starts, writes)
    return windows


@per_model
def _read(c: QueueColumns) -> AnySelect:
    wanted = unnest("windows", {"name": Text()})
    named, moved = c.registry.alias("_named"), c.registry.alias("_moved")
    entries = wanted.outerjoin(named, _is_entry(named, wanted.c.name)).outerjoin(
        moved, _is_entry(moved, _moved_to(named))
    )
    entry, data = (
        func.coalesce(moved.c.name, wanted.c.name),
        func.coalesce(moved.c.data, named.c.data),
    )
    return select(wanted.c.name, epoch(NOW), entry, data).select_from(entries)


def write(connection: Connection, c: QueueColumns, windows: list[RateWindow]) -> None:
    entries: dict[str, dict[str, Any]] = {}
    for window in windows:
        entry, writes = window.entry, window.writes + 1
        if writes > _MOVES_EVERY:
            if entry != window.name:
                connection.execute(_remove(c), {"entry": entry})
            entry, writes = f"{window.name}\x1e{secrets.token_hex(8)}", 1
            entries[window.name] = {"starts": [], "moved_to": entry}
        expires = window.starts[-1][0] + window.per
        entries[entry] = {"starts": window.starts, "expires": expires, "writes": writes}
    fetch(connection, _put(c), {"entries": msgspec.json.encode(entries).decode()})


@per_model
def _put(c: QueueColumns) -> Insert:
    given = func.jsonb_each(cast(bindparam("entries", type_=Text), JSONB))
    entries = given.table_valued("key", "value")
    return registry.put(c, registry.Kind.RATE, entries).returning(c.registry.c.kind)


@per_model
def _remove(c: QueueColumns) -> Delete:
    return registry.remove(c, registry.Kind.RATE, c.registry.c.name == bindparam("entry"))


def forget_expired(connection: Connection, c: QueueColumns) -> None:
    moved, moved_to = c.registry.alias("_moved"), _moved_to(c.registry)
    has_expired = cast(c.registry.c.data["expires"].astext, Double) < epoch(NOW)
    leads_nowhere = moved_to.is_not(None) & ~exists().where(_is_entry(moved, moved_to))
    connection.execute(registry.remove(c, registry.Kind.RATE, has_expired | leads_nowhere))


def _is_entry(entries: FromClause, name: ColumnElement[str]) -> Condition:
    return looks_up(entries.c.name, name) & (entries.c.kind == constant(registry.Kind.RATE))


def _moved_to(entries: FromClause) -> ColumnElement[str]:
    return entries.c.data.op("->>", return_type=Text)(constant("moved_to"))
