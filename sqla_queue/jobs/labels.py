"""Lane labels, which fair shares, limits and batch handlers all rest on.

A job's `lane_label` decides which lane it stands in. For fair shares, each value of the `fair_by`
column gets a lane, and `worker/fairness.py` lets the lanes take turns. A task with a limit or a
batch handler gets lanes of its own, so that a worker can skip its jobs or take many together.

See `relabelling.py` for the jobs that stand in the wrong lane.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Text,
    case,
    cast,
    func,
    null,
)

from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import (
    Condition,
    Values,
    constant,
    one_of,
)
from sqla_queue.schema.columns import JobColumns
from sqla_queue.schema.indexes import LIMITED_LANE

_LENGTH = 16
_ONE_TASK = "t"
_DOUBLED = ("\\", "\\\\")
_SEPARATOR = "\x1f"


@dataclass
class Labelling:
    """The rule that gives a job its label, in Python and in SQL. The two must agree.

    Producers use `label()`, so that most jobs start in the right lane. Workers use `expression()`
    to find and move the others.
    """

    columns: JobColumns
    fair_by: Column[Any] | None = None
    own_lanes: dict[str, Column[Any] | None] = field(default_factory=dict)
    """Tasks that share no lane with others, each with the column that divides it further."""
    limited: set[str] = field(default_factory=set)
    """The tasks in `own_lanes` that have a limit."""

    def __bool__(self) -> bool:
        return self.fair_by is not None or bool(self.own_lanes)

    def label(self, task: str, values: Mapping[str, Any]) -> str:
        """The label of a job with these column values, or "" to leave it to a worker."""
        if self.fair_by is None and task not in self.own_lanes:
            return ""
        parts = [task if task in self.own_lanes else ""]
        for column in (self.own_lanes.get(task), self.fair_by):
            value = None if column is None else values.get(column.key)
            if value is None and column is not None and (column.default or column.server_default):
                return ""
            if value is not None and type(value) not in (int, str, UUID):
                return ""
            parts.append("" if value is None else str(value))
        text = _SEPARATOR.join(parts).encode()
        digest = hashlib.sha256(text).hexdigest()[:_LENGTH]
        prefix = LIMITED_LANE if task in self.limited else _ONE_TASK
        return prefix + digest if task in self.own_lanes else digest

    def source(self) -> ColumnElement[str]:
        """The text that a label is the hash of. Claims compare it, which spares them the hash."""
        task, separator = self.columns.task, constant(_SEPARATOR)
        fair = null() if self.fair_by is None else cast(self.fair_by, Text)
        # `concat()` and `convert_to()` would be shorter, but Citus needs immutable functions.
        parts = (case((one_of(task, self.own_lanes), task)), self.limit_key(), fair)
        name, key, tenant = (func.coalesce(each, constant(""), type_=Text) for each in parts)
        return (name + separator + key + separator + tenant).collate("C")

    def expression(self) -> ColumnElement[str]:
        task = self.columns.task
        has_own_lane = one_of(task, self.own_lanes)
        text = func.replace(self.source(), *map(constant, _DOUBLED))
        digest = func.encode(func.sha256(func.decode(text, constant("escape"))), constant("hex"))
        label = func.left(digest, constant(_LENGTH), type_=Text)
        shared = constant("") if self.fair_by is None else label
        # Most labels depend on the task alone, and need no hashing for each row.
        fixed = [
            (task == constant(name), constant(self.label(name, {})))
            for name, column in self.own_lanes.items()
            if column is None and self.fair_by is None
        ]
        return case(
            *fixed,
            (one_of(task, sorted(self.limited)), constant(LIMITED_LANE) + label),
            (has_own_lane, constant(_ONE_TASK) + label),
            else_=shared,
        )

    @property
    def rules(self) -> dict[str, str]:
        """What each task's labels are made from, to compare between workers. "" is for the rest."""
        fair = "" if self.fair_by is None else self.fair_by.name
        return {"": fair} | {
            task: f"{task in self.limited}/{'' if by is None else by.name}/{fair}"
            for task, by in self.own_lanes.items()
        }

    def on_claim(self) -> Values:
        """Running jobs count towards a limit by their label, whichever lane they came from."""
        c = self.columns
        has_limit = one_of(c.task, sorted(self.limited))
        label = case(
            (has_limit & ~is_limited(c), as_subquery(self.expression())), else_=c.lane_label
        )
        return {c.lane_label: label} if self.limited else {}

    def limit_key(self) -> ColumnElement[Any]:
        """The value that the job's limit is counted by, as text."""
        choices = [
            (self.columns.task == constant(task), cast(column, Text))
            for task, column in self.own_lanes.items()
            if column is not None
        ]
        return case(*choices) if choices else cast(null(), Text)


def holds_one_task(c: JobColumns) -> Condition:
    return func.starts_with(c.lane_label, constant(_ONE_TASK), type_=Boolean)


def is_limited(c: JobColumns) -> Condition:
    return func.starts_with(c.lane_label, constant(LIMITED_LANE), type_=Boolean)
