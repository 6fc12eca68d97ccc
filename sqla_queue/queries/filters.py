"""Filters on jobs, and the conditions that they become on the live table or on history."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict
from uuid import UUID

from sqlalchemy import Column, ColumnElement, LargeBinary, Table, cast, literal, select, tuple_
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.types import JSON

from sqla_queue import options as check
from sqla_queue import passwords
from sqla_queue.db.expressions import NOW, Condition, constant
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.large_arguments import whole_payload
from sqla_queue.queries import causes, flows, masking
from sqla_queue.queries.mentions import mentions
from sqla_queue.queries.parsing import checked_text, value_from_text
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.schema.mixins import JobMixin, QueueMixin
from sqla_queue.status import Status

DUE, SCHEDULED = "due", "scheduled"
STATES = (*map(str, Status), DUE, SCHEDULED)
"""What a filter's `status` may be. The last two divide the pending jobs."""

_SYNONYMS = {"running": "processing", "canceled": "cancelled", "completed": "done"}

TEXT_FIELDS = ("status", "task", "queue", "error", "error_pattern", "argument", "flow")


class JobFilter(TypedDict, total=False):
    """Jobs must match every entry that is not `None`."""

    status: str | None
    task: str | tuple[str, ...] | None
    """A name, or any of several. A task's present name stands for its aliases too."""
    queue: str | None
    error: str | None
    """Text within the last error, in any letter case. Passwords count as `***`."""
    error_pattern: str | None
    """The `error_pattern` of a `DeadLetterGroup`."""
    argument: str | int | UUID | None
    """Whole words among a job's arguments, keys and own columns, in any letter case."""
    flow: int | str | None
    """The id of any job of a flow."""
    columns: Mapping[str, Any] | None
    """Values by column name. Text is read as the column's type, and `None` means NULL."""


@dataclass(frozen=True)
class Search:
    """A filter as somebody typed it, on the command line or in the dashboard."""

    status: str | None = None
    task: str | None = None
    queue: str | None = None
    error: str | None = None
    error_pattern: str | None = None
    """An empty pattern finds the jobs without an error, while `None` finds all."""
    argument: str | None = None
    flow: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    """Pairs of a column's name and its value as text."""

    def filter(self, c: QueueColumns) -> JobFilter:
        values = column_values(c, self.columns)
        return {
            "status": self.status,
            "task": self.task,
            "queue": self.queue,
            "error": self.error,
            "error_pattern": self.error_pattern,
            "argument": self.argument,
            "flow": self.flow,
            "columns": {column.name: value for column, value in values.items()},
        }


def state_of(typed: str) -> str:
    state = typed.strip().lower()
    state = _SYNONYMS.get(state, state)
    if state not in STATES:
        raise ArgumentError(f"A status is one of {', '.join(STATES)}, not {typed!r:.80}")
    return state


def status_of(wanted: JobFilter) -> Status | None:
    if (typed := wanted.get("status")) is None:
        return None
    return Status.PENDING if state_of(typed) in (DUE, SCHEDULED) else Status(state_of(typed))


def conditions(c: QueueColumns, table: Table, wanted: JobFilter) -> list[Condition]:
    check.known(wanted, JobFilter, "filter")
    found = conditions_beside_status(c, table, wanted)
    if status := status_of(wanted):
        run_at, state = table.c[c.run_at.key], state_of(wanted["status"] or "")
        timing = {DUE: [run_at <= NOW], SCHEDULED: [run_at > NOW]}.get(state, [])
        return [table.c[c.status.key] == constant(status), *timing, *found]
    return [table.c[c.status.key].is_not(None), *found]


def conditions_beside_status(c: QueueColumns, table: Table, wanted: JobFilter) -> list[Condition]:
    found = own_rows(c, table)
    last_error = table.c[c.last_error.key]
    for name, column in (("task", c.task_in(table)), ("queue", c.queue_in(table))):
        if (value := wanted.get(name)) is not None:
            names = value if isinstance(value, tuple) else (value,)
            found.append(column.in_([checked_text(str(each), name) for each in names]))
    if (error := wanted.get("error")) is not None:
        found.append(masking.shows(last_error, checked_text(error, "error")))
    if (pattern := wanted.get("error_pattern")) is not None:
        found.append(causes.has_pattern(last_error, checked_text(pattern, "error_pattern")))
    if (words := wanted.get("argument")) is not None:
        searched: list[ColumnElement[Any]] = [*searched_columns(c, table)]
        if c.as_jobs:
            searched[0] = whole_payload(c.as_jobs, table)
        found.append(mentions(searched, checked_text(str(words), "argument")))
    if (member := wanted.get("flow")) is not None:
        if not (jobs := c.as_jobs):
            raise ArgumentError("Only a JobQueue has flows, since rows never wait for each other")
        found.append(flows.is_in_flow(jobs, table.c.id, value_from_text(jobs.id, str(member))))
    for name, value in (wanted.get("columns") or {}).items():
        found.append(_equals(table, column_named(c, name), value))
    return found


def own_rows(c: QueueColumns, table: Table) -> list[Condition]:
    """The condition, if any is needed, that keeps a subclass's queue to that subclass's rows."""
    if not c.mapper.inherits or table is not c.table:
        return []
    return [tuple_(*c.keys).in_(select(*c.keys).select_from(c.mapper).correlate(None))]


def own_columns(c: QueueColumns) -> dict[str, Column[Any]]:
    """The columns that the application added to the mixin's, by name."""
    ours = vars(JobMixin if c.as_jobs else QueueMixin)
    return {column.name: column for column in c.table.columns if column.key not in ours}


def searched_columns(c: QueueColumns, table: Table) -> list[Column[Any]]:
    """Where the filter `argument` looks. A job's payload comes first."""
    ours = (jobs.payload, jobs.unique_key, jobs.serial_key) if (jobs := c.as_jobs) else ()
    shown = (each for name, each in own_columns(c).items() if not passwords.is_secret(name))
    return [table.c[each.key] for each in (*ours, *shown) if not isinstance(each.type, LargeBinary)]


def column_named(c: QueueColumns, name: str) -> Column[Any]:
    """Find a column by its name in the table or in the model, in any letter case."""
    by_name = {column.name: column for column in c.table.columns}
    by_name |= {key: each for key, each in c.mapper.columns.items() if each.table is c.table}
    folded = {key.casefold(): column for key, column in by_name.items()}
    column = by_name.get(name, folded.get(name.strip().casefold()))
    if column is None:
        own = ", ".join(own_columns(c)) or "none"
        raise ArgumentError(f"{c.table.name} has no column {name!r:.80}. Its own are: {own}")
    return column


def _equals(table: Table, column: Column[Any], given: Any) -> Condition:
    # History lacks the columns that only a live job needs, so there they count as NULL.
    if column.key not in table.c:
        return literal(given is None)
    if given is None:
        return table.c[column.key].is_(None)
    value = value_from_text(column, given) if isinstance(given, str) else given
    if isinstance(column.type, JSON):
        return cast(table.c[column.key], JSONB) == literal(value, JSONB)
    return table.c[column.key] == literal(value, column.type)


def column_values(
    c: QueueColumns, pairs: Iterable[tuple[str, str]]
) -> dict[Column[Any], str | None]:
    """Look up the columns that were named. The word `null` means NULL in a nullable column."""
    values: dict[Column[Any], str | None] = {}
    for name, value in pairs:
        column = column_named(c, name)
        if column in values:
            raise ArgumentError(f"{column.name} is given twice")
        values[column] = None if value.strip().lower() == "null" and column.nullable else value
    return values
