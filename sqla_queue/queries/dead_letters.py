"""Dead jobs, grouped by their task and what went wrong."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, func, select

from sqla_queue import options as check
from sqla_queue.db.expressions import constant, has_status
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.queries import depths, filters
from sqla_queue.queries.filters import JobFilter, first_line_of, pattern_of
from sqla_queue.queries.records import record_of
from sqla_queue.queries.stored_json import whole_rows
from sqla_queue.schema.columns import QueueColumns


@dataclass(frozen=True)
class DeadLetterGroup:
    task: str
    error_pattern: str
    """The error's first line, with # for its numbers, ids and mail addresses, and no password."""
    count: int
    first_at: datetime | None
    last_at: datetime | None
    example_id: Any
    """The job that died last."""
    example_error: str | None
    is_estimate: bool
    """Only the latest dead jobs were grouped, so there are at least `count`."""

    @property
    def filter(self) -> JobFilter:
        """The group's jobs: `find(session, **group.filter)`, `matching(**group.filter)`."""
        return {"status": "dead", "task": self.task, "error_pattern": self.error_pattern}


def dead_letters(connection: Connection, c: QueueColumns, limit: int) -> list[DeadLetterGroup]:
    """The largest groups first."""
    task, line = c.task_in(c.table), first_line_of(c.last_error)
    dead = select(task.label("task"), line.label("line"), c.finished_at.label("at"))
    dead = dead.where(has_status(c, "dead"), *filters.own_rows(c, c.table))
    latest = dead.order_by(c.finished_at.desc()).limit(constant(depths.EXACT_UP_TO + 1)).subquery()
    # Finding a pattern is slow, so equal messages are grouped first, and each is matched once.
    alike = (
        select(latest.c.task, latest.c.line, func.count().label("jobs"))
        .add_columns(func.min(latest.c.at).label("first"), func.max(latest.c.at).label("last"))
        .group_by(latest.c.task, latest.c.line)
        .subquery("alike")
    )
    pattern, jobs = pattern_of(alike.c.line), func.sum(alike.c.jobs)
    groups = (
        select(alike.c.task, pattern, jobs, func.min(alike.c.first), func.max(alike.c.last))
        .add_columns(func.sum(jobs).over())
        .group_by(alike.c.task, pattern)
        .order_by(jobs.desc(), func.max(alike.c.last).desc())
        .limit(check.count(limit, "limit"))
    )
    found = []
    with steered(connection, FRESH_PLANS):
        for name, words, count, first_at, last_at, total in connection.execute(groups).all():
            wanted: JobFilter = {"status": "dead", "task": name, "error_pattern": words}
            last = whole_rows(c, c.table).where(*filters.conditions(c, c.table, wanted))
            row = (
                connection.execute(last.where(c.finished_at == last_at).limit(1)).mappings().first()
            )
            # The example is missing if somebody has retried or discarded it since the first query.
            if row is not None:
                job = record_of(c, row)
                is_estimate = total > depths.EXACT_UP_TO
                times, example = (first_at, last_at), (job.id, job.last_error)
                found.append(
                    DeadLetterGroup(name, words, int(count), *times, *example, is_estimate)
                )
    return found
