"""Limits on how many of a task's jobs run at once or start in a period, across all workers.

Running jobs are counted in the table itself, so a crash cannot leave a counter wrong. Recent starts
are kept in the registry (see `rate_windows.py`). `worker/limits.py` reads both under an advisory
lock, and claims only what they allow in the same transaction.
"""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, Connection, Double, bindparam, func, select, true, union

from sqla_queue import options as check
from sqla_queue.db import locks
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    epoch,
    has_status,
    one_of,
    still_has_status,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.db.precompiled import fetch
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.labels import Labelling, is_limited
from sqla_queue.schema.columns import QueueColumns, per_model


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


def take_turn(connection: Connection, c: QueueColumns) -> bool:
    """Try the lock under which a worker counts and claims."""
    return bool(fetch(connection, _take_turn(c), {})[0][0])


@per_model
def _take_turn(c: QueueColumns) -> AnySelect:
    return select(locks.trying(c, "limits"))


def count_running(labelling: Labelling) -> AnySelect:
    """Select the time, and each limited task and value of its `by` column with its running jobs.

    Those are the jobs in `running_id` that still run, and those started since `started_since`.
    """
    c, limit_key = labelling.columns, labelling.limit_key().label("limit_key")
    jobs = select(c.id, c.task, limit_key).where(is_limited(c), one_of(c.task, labelling.own_lanes))
    earlier = unnest("running", {"id": BigInteger()})
    since = func.to_timestamp(bindparam("started_since", type_=Double))
    limited = union(
        jobs.where(looks_up(c.id, earlier.c.id), still_has_status(c, "processing")),
        jobs.where(has_status(c, "processing"), c.started_at >= since),
    ).subquery("_limited")
    bucket = (limited.c.task, limited.c.limit_key)
    counted = select(*bucket, func.array_agg(limited.c.id)).group_by(*bucket).subquery("_counted")
    now = select(epoch(NOW)).subquery("_now")
    return select(now, counted).select_from(now.outerjoin(counted, true()))
