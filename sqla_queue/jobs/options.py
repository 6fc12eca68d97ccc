"""A job's options, checked and turned into the values of its row."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, TypedDict

from sqlalchemy import Column

from sqla_queue import options as check
from sqla_queue.codec import jsonb
from sqla_queue.db.lengths import exceeded_length
from sqla_queue.durations import LONGEST, Duration
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.debounce import debounce_values
from sqla_queue.jobs.expiry import expiry_values
from sqla_queue.jobs.handles import JobBatch, JobHandle
from sqla_queue.jobs.insert import DELAY
from sqla_queue.jobs.labels import Labelling
from sqla_queue.schema import JobColumns, JobMixin
from sqla_queue.schema.checks import within_range
from sqla_queue.schema.columns import DEFAULT_QUEUE

Parent = JobHandle | JobBatch | int
Unique = check.FlowKey | bool | Callable[..., check.FlowKey]


class JobOptions(TypedDict, total=False):
    queue: str
    priority: int
    """Higher runs first."""
    max_attempts: int
    delay: Duration | None
    run_at: datetime | None
    expires: Duration | None
    """Cancel the job if it has not started this long after it was enqueued. `None` is never."""
    columns: Mapping[str, Any]
    """Values for the job model's own columns."""
    unique: Unique
    """One waiting job per task and key. `True` makes the arguments the key. A function makes it
    from those that it names."""
    unique_until: Literal["started", "finished"]
    debounce: Duration | None
    """Run this long after the latest request for the key, with that request's arguments."""
    debounce_max: Duration | None
    """But no later than this after the first request."""
    serial: check.FlowKey
    """Jobs with one key run one at a time, in order."""
    after: Parent | Iterable[Parent]
    """Run once these jobs are done."""


@dataclass(frozen=True, eq=False)
class JobTemplate:
    """What the jobs of one task with one set of options have in common."""

    columns: JobColumns
    values: Mapping[str, Any]
    """Parameters of the INSERT: column values, and perhaps `DELAY`."""
    unique_by_arguments: bool = False
    """Whether each job's key comes from its arguments, as their digest or through a function."""
    after: tuple[Parent, ...] = ()
    aliases: tuple[str, ...] = ()

    @property
    def is_unique(self) -> bool:
        return self.unique_by_arguments or "unique_key" in self.values

    def check_columns(self) -> None:
        for column in self._unfilled:
            raise ArgumentError(
                f"Column {column.name!r} of {self.columns.table.name} needs a value: "
                f"use task.using(columns={{{column.key!r}: ...}})"
            )

    def check_parents(self, buffered: Iterable[Any]) -> None:
        """Each parent must be saved already, or wait in the same session's buffer."""
        if unsaved := {p for p in self.after if isinstance(p, JobHandle) and p.id is None}:
            for entry in buffered:
                unsaved.discard(getattr(entry, "handle", None))
                if not unsaved:
                    return
            raise _never_saved(unsaved.pop())

    def parent_ids(self) -> list[int]:
        ids: set[int] = set()
        for parent in self.after:
            if isinstance(parent, JobBatch):
                ids.update(parent.ids)
            elif isinstance(parent, int):
                ids.add(parent)
            elif parent.id is None:
                raise _never_saved(parent)
            else:
                ids.add(parent.id)
        return sorted(ids)

    @cached_property
    def _unfilled(self) -> list[Column[Any]]:
        return [
            column
            for column in self.columns.table.columns
            if not (column.nullable or column.default or column.server_default)
            and self.values.get(column.key) is None
        ]


def overridden(options: JobOptions, given: JobOptions) -> JobOptions:
    """`options` with those `given` to `using()`, less any that those take the place of."""
    if given.get("debounce") is not None and (given.get("delay") or given.get("run_at")):
        raise ArgumentError("debounce= sets the time, so give it without delay= and run_at=")
    replaced = set()
    if given.keys() & {"delay", "run_at"} or given.get("debounce") is not None:
        replaced |= {"delay", "run_at"}
    if given.get("unique") is False or given.get("debounce", 0) is None:
        replaced |= {"debounce", "debounce_max"}
    kept: Any = {name: value for name, value in options.items() if name not in replaced}
    merged: JobOptions = kept | given
    # Workers give a job that has no time of its own its task's, so "never" has to be stored.
    if options.get("expires") and merged["expires"] is None:
        merged["expires"] = LONGEST
    merged["columns"] = {**options.get("columns", {}), **given.get("columns", {})}
    return merged


def build_template(
    labelling: Labelling, task: str, options: JobOptions, aliases: tuple[str, ...] = ()
) -> JobTemplate:
    check.known(options, JobOptions, "job")
    c = labelling.columns
    values = _own_values(c, options.get("columns", {}))
    values["task"] = task
    values["queue"] = check.name(options.get("queue", DEFAULT_QUEUE), "queue")
    values["priority"] = check.priority(options.get("priority", 0))
    if "max_attempts" in options:
        values["max_attempts"] = check.count(options["max_attempts"], "max_attempts")

    values |= expiry_values(options) | debounce_values(options)
    if delay := values.pop(DELAY, None) or check.delay(options.get("delay"), options.get("run_at")):
        values[DELAY] = delay
    elif run_at := options.get("run_at"):
        values["run_at"] = within_range(run_at)
    # Only a job that is due now is labelled. Later ones get their lane when they come due.
    elif lane := labelling.label(task, values):
        values["lane_label"] = lane

    unique = options.get("unique", False)
    if not (isinstance(unique, bool) or callable(unique)):
        values["unique_key"] = check.flow_key(unique, "unique")
    if _is_unique_until_finished(options):
        values["unique_until_finished"] = True
    if "serial" in options:
        key = check.flow_key(options["serial"], "serial")
        values |= {"serial_key": key, "status": "waiting", "watched": True}
    by_arguments = unique is True or callable(unique)
    return JobTemplate(c, values, by_arguments, _parents(c, options.get("after", ())), aliases)


def _own_values(c: JobColumns, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    if isinstance(c.mapper.polymorphic_on, Column) and c.mapper.polymorphic_on is not c.task:
        values[c.mapper.polymorphic_on.key] = c.mapper.polymorphic_identity
    for name, value in given.items():
        column = c.mapper.columns.get(name, c.table.columns.get(name))
        if not isinstance(column, Column) or name in vars(JobMixin):
            own = [each.key for each in c.table.columns if each.key not in vars(JobMixin)]
            raise ArgumentError(
                f"columns= takes the model's own columns ({', '.join(own) or 'it has none'}), "
                f"not {name!r}"
            )
        if isinstance(value, str) and not jsonb.is_storable_text(value):
            raise ArgumentError(f"Column {name!r} cannot hold a NUL or a lone surrogate")
        if length := exceeded_length(column.type, value):
            raise ArgumentError(
                f"Column {name!r} takes at most {length} characters in a value: "
                f"shorten {value!r:.80}, or widen the column"
            )
        values[column.key] = value
    return values


def _is_unique_until_finished(options: JobOptions) -> bool:
    until = options.get("unique_until", "started")
    if until not in ("started", "finished"):
        raise ArgumentError(f"unique_until must be 'started' or 'finished', not {until!r}")
    return until == "finished"


def _parents(c: JobColumns, after: Parent | Iterable[Parent]) -> tuple[Parent, ...]:
    is_many = isinstance(after, Iterable) and not isinstance(after, JobBatch | str)
    parents: tuple[Any, ...] = tuple(after) if is_many else (after,)  # type: ignore[arg-type]
    for parent in parents:
        if not isinstance(parent, Parent) or isinstance(parent, bool):
            raise ArgumentError(
                "after= takes what enqueue() and enqueue_many() return, or job ids, "
                f"not {parent!r:.80}"
            )
    if parents and not c.keeps_history:
        raise ArgumentError(
            "after= needs history to learn how a finished parent ended. "
            f"Set {c.mapper.class_.__name__}.__keep_history__ to a duration, even a short one"
        )
    return parents


def _never_saved(parent: JobHandle) -> ArgumentError:
    return ArgumentError(
        f"after= names a job of task {parent.task!r} that was never saved: "
        "it was rolled back, or it waits in another session"
    )
