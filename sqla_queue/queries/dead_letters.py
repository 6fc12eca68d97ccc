"""Dead jobs, grouped by their task and what went wrong."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, Text, func, select
from sqlalchemy.dialects.postgresql import ARRAY, aggregate_order_by

from sqla_queue.db.expressions import AnyRow, AnySelect, constant, has_status
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.queries import causes, depths, filters
from sqla_queue.queries.filters import JobFilter
from sqla_queue.schema.columns import QueueColumns, per_model

_EXAMPLES = 5


@dataclass(frozen=True)
class DeadLetterGroup:
    task: str
    error_pattern: str
    """The error's first line, with # for what is no part of its cause, and without passwords."""
    count: int
    first_at: datetime | None
    last_at: datetime | None
    example_id: Any
    """The job that died last."""
    example_error: str | None
    is_estimate: bool
    """Only the latest dead jobs were grouped, so there are at least `count`."""
    varying: list[list[str]]
    """A few of the values behind each # at which the errors were seen to differ."""

    @property
    def filter(self) -> JobFilter:
        """The group's jobs: `find(session, **group.filter)`, `matching(**group.filter)`."""
        return {"status": "dead", "task": self.task, "error_pattern": self.error_pattern}


class DeadLetters(list[DeadLetterGroup]):
    """A page of groups. `groups` and `jobs` count those of all pages."""

    def __init__(self, groups: int, jobs: int) -> None:
        self.groups, self.jobs = groups, jobs


class _Cause(NamedTuple):
    task: str
    pattern: str
    jobs: int
    outlines: list[AnyRow]
    """Rows of `_outlines()`, the latest first."""


def dead_letters(
    connection: Connection, c: QueueColumns, names: Mapping[str, str], limit: int, offset: int
) -> DeadLetters:
    """The largest groups first.

    `names` gives a task's present name for each former one. A filter on the present name finds the
    jobs of both, so they have to be one group.
    """
    with steered(connection, FRESH_PLANS):
        found = _causes(connection, c, names)
        page = DeadLetters(len(found), sum(cause.jobs for cause in found))
        for cause in found[offset : offset + limit]:
            if group := _described(connection, c, cause, page.jobs > depths.EXACT_UP_TO):
                page.append(group)
    return page


def _causes(connection: Connection, c: QueueColumns, names: Mapping[str, str]) -> list[_Cause]:
    by_task: defaultdict[str, dict[str, list[AnyRow]]] = defaultdict(dict)
    for row in connection.execute(_outlines(c, depths.EXACT_UP_TO + 1)):
        by_task[names.get(row.task, row.task)].setdefault(row.outline, []).append(row)
    found = []
    for task, rows in by_task.items():
        jobs = {text: sum(row.jobs for row in alike) for text, alike in rows.items()}
        for pattern, outlines in causes.patterns(jobs):
            members = [row for outline in outlines for row in rows[outline]]
            found.append(_Cause(task, pattern, sum(row.jobs for row in members), members))
    # Groups of one size keep their order while more jobs die, so that pages hold still.
    return sorted(found, key=lambda cause: (-cause.jobs, cause.task, cause.pattern))


@per_model
def _outlines(c: QueueColumns, most: int) -> AnySelect:
    task, line = c.task_in(c.table), causes.first_line_of(c.last_error)
    dead = select(task.label("task"), line.label("line"), c.finished_at.label("at"))
    dead = dead.where(has_status(c, "dead"), *filters.own_rows(c, c.table))
    latest = dead.order_by(c.finished_at.desc()).limit(constant(most)).subquery()
    # Making an outline is slow, so equal messages are grouped first, and each is read once.
    alike = (
        select(latest.c.task, latest.c.line, func.count().label("jobs"))
        .add_columns(func.min(latest.c.at).label("first"), func.max(latest.c.at).label("last"))
        .group_by(latest.c.task, latest.c.line)
        .subquery("alike")
    )
    outline, last = causes.outline_of(alike.c.line), func.max(alike.c.last)
    by_age = aggregate_order_by(alike.c.line, alike.c.last.desc().nulls_last())
    lines = func.array_agg(by_age, type_=ARRAY(Text))[constant(1) : constant(_EXAMPLES)]
    return (
        select(alike.c.task, outline.label("outline"), lines.label("lines"), last.label("last"))
        .add_columns(func.int8(func.sum(alike.c.jobs)).label("jobs"))
        .add_columns(func.min(alike.c.first).label("first"))
        .group_by(alike.c.task, outline)
        .order_by(last.desc().nulls_last())
    )


def _described(
    connection: Connection, c: QueueColumns, cause: _Cause, is_estimate: bool
) -> DeadLetterGroup | None:
    """`None` if somebody has retried or discarded the group's latest job since it was counted."""
    latest = cause.outlines[0]
    example = select(*c.keys, c.last_error).where(
        *filters.conditions(c, c.table, {"status": "dead", "task": latest.task}),
        c.finished_at == latest.last,
        causes.first_line_of(c.last_error) == latest.lines[0],
    )
    if (found := connection.execute(example.limit(constant(1))).first()) is None:
        return None
    *key, error = found
    lines = islice(chain.from_iterable(row.lines for row in cause.outlines), _EXAMPLES)
    return DeadLetterGroup(
        task=cause.task,
        error_pattern=cause.pattern,
        count=cause.jobs,
        first_at=min((row.first for row in cause.outlines if row.first), default=None),
        last_at=latest.last,
        example_id=key[0] if len(key) == 1 else tuple(key),
        example_error=error,
        is_estimate=is_estimate,
        varying=causes.particulars(cause.pattern, lines),
    )
