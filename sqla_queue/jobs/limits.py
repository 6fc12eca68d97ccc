"""Limits on how many of a task's jobs run at once or start in a period, across all workers.

Running jobs are counted in the table itself, so a crash cannot leave a counter wrong. Recent starts
are kept in the registry, as a `RateWindow`. `worker/limits.py` reads both under an advisory lock,
and claims only what they allow in the same transaction.
"""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Double, Text, cast, func, select

from sqla_queue import options as check
from sqla_queue.db import registry
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch, has_status, one_of
from sqla_queue.db.keys import looks_up
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.labels import Labelling, is_limited
from sqla_queue.schema.columns import QueueColumns, per_model

_RESOLUTION = 50


@dataclass(frozen=True, kw_only=True, eq=False)
class Limit:
    running: int | None = None
    """The most jobs that run at once."""
    rate: int | None = None
    """The most jobs that start in any stretch of `per`."""
    per: Duration = 1
    by: Any = None
    """A column of the job model. Each of its values gets a limit of its own."""

    def __post_init__(self) -> None:
        if self.running is None and self.rate is None:
            raise ArgumentError("A Limit needs running=, rate= or both")
        for name in ("running", "rate"):
            if getattr(self, name) is not None:
                check.count(getattr(self, name), name)
        per_seconds(self)


def per_seconds(limit: Limit) -> float:
    return check.seconds(limit.per, "per", positive=True)


def count_running(labelling: Labelling) -> AnySelect:
    """Select each limited task and value of its `by` column, with the number of jobs running."""
    c, limit_key = labelling.columns, labelling.limit_key().label("limit_key")
    jobs = select(c.task, limit_key).where(has_status(c, "processing"), is_limited(c))
    limited = jobs.where(one_of(c.task, labelling.own_lanes)).subquery("_limited")
    return select(limited, func.count()).group_by(*limited.c)


@dataclass
class RateWindow:
    """The starts within the last `per` seconds.

    To bound the list's size, starts that fall close together are recorded at the later time.
    """

    rate: int
    per: float
    now: float
    starts: list[list[Any]]
    """Pairs of a time and a count, oldest first."""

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


def read_starts(
    connection: Connection, c: QueueColumns, names: list[str]
) -> tuple[float, dict[str, list[list[Any]]]]:
    """The database's time, and the starts recorded under each name."""
    rows = connection.execute(_read(c), {"windows_name": names}).all()
    return rows[0].now, {row.name: row.data["starts"] if row.data else [] for row in rows}


@per_model
def _read(c: QueueColumns) -> AnySelect:
    wanted, entry = unnest("windows", {"name": Text()}), c.registry.c
    matches = (entry.kind == constant(registry.Kind.RATE)) & looks_up(entry.name, wanted.c.name)
    return select(epoch(NOW).label("now"), wanted.c.name, entry.data).outerjoin_from(
        wanted, c.registry, matches
    )


def write_windows(connection: Connection, c: QueueColumns, windows: dict[str, RateWindow]) -> None:
    entries = [
        {"name": name, "data": {"starts": each.starts, "expires": each.starts[-1][0] + each.per}}
        for name, each in windows.items()
    ]
    connection.execute(_put(c), entries)


@per_model
def _put(c: QueueColumns) -> Any:
    return registry.put(c, registry.Kind.RATE)


def forget_expired(connection: Connection, c: QueueColumns) -> None:
    expires = cast(c.registry.c.data["expires"].astext, Double)
    connection.execute(registry.remove(c, registry.Kind.RATE, expires < epoch(NOW)))
