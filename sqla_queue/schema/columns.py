"""The column map, against which every statement is written once for both mixins.

A queue holds either jobs (`JobMixin`) or the application's own rows (`QueueMixin`). The map answers
whatever depends on that, such as a row's task or the table of finished rows. Features that only
jobs have start from `as_jobs`. Throughout the package, `c` is a column map.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import (
    BigInteger,
    BinaryExpression,
    Column,
    ColumnElement,
    FromClause,
    Table,
    Text,
    cast,
    false,
    func,
    inspect,
    literal,
    literal_column,
    null,
)
from sqlalchemy.orm import Mapper
from sqlalchemy.sql import operators, visitors

from sqla_queue.durations import to_seconds
from sqla_queue.errors import DefinitionError
from sqla_queue.options import NO_PRIORITY, NO_QUEUE
from sqla_queue.schema import companions

DEFAULT_QUEUE = "default"
COLUMN_MAP = "_sqla_queue_columns"

Key = tuple[Any, ...]
"""The values of a row's primary key."""


class QueueColumns:
    """The columns that both mixins have, under the same names.

    The methods answer for a queue of rows, and `JobColumns` overrides them for jobs.
    """

    prefix: ClassVar[str]
    role: ClassVar[str]
    """What the table holds, as its `Table.info` records it."""
    again: Column[Any] | None = None
    """Marks a row that was enqueued while it ran, to run once more. Jobs have no such column."""

    def __init__(self, mapper: Mapper[Any]) -> None:
        self.mapper = mapper
        self.status = self._column("status")
        self.table: Table = self.status.table
        self.priority = self._column("priority")
        self.attempts = self._column("attempts")
        self.max_attempts = self._column("max_attempts")
        self.enqueued_at = self._column("enqueued_at")
        self.run_at = self._column("run_at")
        self.started_at = self._column("started_at")
        self.finished_at = self._column("finished_at")
        self.claimed_by = self._column("claimed_by")
        self.claim_token = self._column("claim_token")
        self.lease_expires_at = self._column("lease_expires_at")
        self.result = self._column("result")
        self.last_error = self._column("last_error")
        self.errors = self._column("errors")
        self.progress = self._column("progress")
        self.headers = self._column("headers")
        self.cancel_requested = self._column("cancel_requested")
        # Set once a lease on the job has run out, since the job may be what killed its worker.
        self.lease_lapsed = self._column("lease_lapsed")
        # Set while the job runs apart from all others whose lease has run out before. Only then is
        # a crash known to be its own fault, so that it can die of one.
        self.isolated = self._column("isolated")
        self.keys = tuple(map(self._key_column, mapper.primary_key))
        # Pending rows that agree on these columns form a lane, worked oldest first.
        self.lane_columns: tuple[Column[Any], ...] = (self.priority,)
        self.lane_id: ColumnElement[int] = self.priority
        self.statements: dict[object, Any] = {}

    @cached_property
    def registry(self) -> Table:
        return companions.registry_table(self.table, self.prefix)

    @property
    def tables(self) -> tuple[Table, ...]:
        """The queue's table, then its companions."""
        return (self.table, self.registry)

    @property
    def changing(self) -> tuple[Column[Any], ...]:
        """The columns that the end of an attempt may change."""
        return (
            *(self.status, self.attempts, self.run_at, self.finished_at, self.result),
            *(self.claim_token, self.lease_expires_at, self.last_error, self.errors),
        )

    @property
    def as_jobs(self) -> "JobColumns | None":
        """This map if the queue holds jobs, which alone have history, signals and dependencies."""
        return None

    @property
    def finished_table(self) -> Table:
        """Where done and cancelled work is. Rows stay in their table, and jobs move to history."""
        return self.table

    @property
    def payload_text(self) -> ColumnElement[Any]:
        """The handler's arguments as JSON text. A row has none."""
        return null()

    @property
    def no_rerun(self) -> dict[Column[Any], Any]:
        """The values of an UPDATE that withdraw a row's request to run again."""
        return {} if self.again is None else {self.again: false()}

    def queue_in(self, source: FromClause) -> ColumnElement[str]:
        """The named queue of the rows in `source`. Queued rows are all in the default one."""
        return cast(literal_column(f"'{DEFAULT_QUEUE}'", Text), Text)

    def task_in(self, source: FromClause) -> ColumnElement[str]:
        """The task of the rows in `source`. A queued row goes by its model's name."""
        return cast(literal(self.mapper.class_.__name__, Text), Text)

    def task_or(self, stand_in: ColumnElement[str]) -> ColumnElement[str]:
        """The task column, or `stand_in` for queued rows, which have none."""
        return stand_in

    def task_and_queue(self, row: Mapping[str, Any]) -> tuple[str, str]:
        """`task_in()` and `queue_in()` for a row that has been read."""
        return self.mapper.class_.__name__, DEFAULT_QUEUE

    def _key_column(self, part: Any) -> Column[Any]:
        """Under joined inheritance, the mapper's own key may belong to another table."""
        for column in (part, *_joined_to(self.mapper, part)):
            if isinstance(column, Column) and column.table is self.table:
                return column
        raise DefinitionError(
            f"{self.table.name} lacks {part}, which is part of {self.mapper.class_.__name__}'s "
            "primary key. Put the mixin on the class whose table has the whole key"
        )

    def _column(self, name: str) -> Column[Any]:
        return self.mapper.columns[self.prefix + name]


class RowColumns(QueueColumns):
    """The columns of a `QueueMixin` model."""

    prefix = "queue_"
    role = "rows"

    def __init__(self, mapper: Mapper[Any]) -> None:
        super().__init__(mapper)
        self.again = self._column("again")


class JobColumns(QueueColumns):
    """The columns of a `JobMixin` model."""

    prefix = ""
    role = "jobs"

    def __init__(self, mapper: Mapper[Any]) -> None:
        super().__init__(mapper)
        self.id = self._column("id")
        self.task = self._column("task")
        self.payload = self._column("payload")
        self.queue = self._column("queue")
        # Sets apart the jobs of one tenant, one limit or one batch task; empty for all others.
        self.lane_label = self._column("lane_label")
        self.unique_key = self._column("unique_key")
        self.unique_until_finished = self._column("unique_until_finished")
        self.serial_key = self._column("serial_key")
        self.parents_left = self._column("parents_left")
        # Set if other jobs wait for this one. Ending it then inserts a signal, which releases them.
        self.watched = self._column("watched")
        # The `finished_at` of the latest death for which dead hooks were enqueued.
        self.hooked_death_at = self._column("hooked_death_at")
        # How long after `enqueued_at` the job may still start.
        self.expires_after = self._column("expires_after")
        self.lane_columns = (self.queue, self.lane_label, self.priority)
        self.lane_id = _lane_id(self.queue, self.lane_label, self.priority)

        keep = mapper.class_.__keep_history__
        self.keeps_history = keep is not False
        self.history_seconds: float | None = (
            None if isinstance(keep, bool) else to_seconds(keep, "__keep_history__", positive=True)
        )

    @cached_property
    def history(self) -> Table:
        return companions.history_table(self.table)

    @cached_property
    def arguments(self) -> Table:
        return companions.arguments_table(self.table)

    @cached_property
    def signals(self) -> Table:
        return companions.signals_table(self.table)

    @cached_property
    def dependencies(self) -> Table:
        return companions.dependencies_table(self.table)

    @cached_property
    def schedules(self) -> Table:
        return companions.schedules_table(self.table)

    @cached_property
    def steps(self) -> Table:
        return companions.steps_table(self.table)

    @cached_property
    def messages(self) -> Table:
        return companions.messages_table(self.table)

    @property
    def tables(self) -> tuple[Table, ...]:
        flow = (self.signals, self.dependencies, self.schedules, self.steps, self.messages)
        return (*super().tables, self.history, self.arguments, *flow)

    @property
    def as_jobs(self) -> Self:
        return self

    @property
    def finished_table(self) -> Table:
        return self.history

    @property
    def payload_text(self) -> ColumnElement[Any]:
        return cast(self.payload, Text)

    def queue_in(self, source: FromClause) -> ColumnElement[str]:
        """A job that names no queue counts as one of the default queue until it is routed."""
        none, default = (literal_column(f"'{name}'", Text) for name in (NO_QUEUE, DEFAULT_QUEUE))
        return func.coalesce(func.nullif(source.c.queue, none), default, type_=Text)

    def task_in(self, source: FromClause) -> ColumnElement[str]:
        return source.c.task

    def task_or(self, stand_in: ColumnElement[str]) -> ColumnElement[str]:
        return self.task

    def task_and_queue(self, row: Mapping[str, Any]) -> tuple[str, str]:
        return row["task"], row["queue"] or DEFAULT_QUEUE

    def computes_defaults(self, *, beside: Container[str]) -> bool:
        """Whether a column other than those in `beside` has a Python default, such as uuid4.

        INSERT ... SELECT would call it once for all rows, so such jobs are inserted row by row.
        """
        defaults = (column.default for column in self.table.columns if column.key not in beside)
        return any(default is not None and default.is_callable for default in defaults)


def _lane_id(queue: Column[Any], label: Column[Any], priority: Column[Any]) -> ColumnElement[int]:
    """One number, which an index compares several times faster than two texts and a priority.

    Its top 16 bits put the highest priority first, and the rest are a hash of all three. It is
    written with functions, as PostgreSQL prints them back, so that Alembic sees no change.
    """
    # The remainder ranks a job that names no priority with those of 0, and changes no other.
    level = func.int8mod(func.int8(priority), literal_column(f"'{-NO_PRIORITY}'"))
    rank = func.int8shl(func.int8not(level), literal_column("48"))
    hashed = func.hashtextextended(queue, func.hashtextextended(label, func.int8(priority)))
    low_bits: ColumnElement[int] = literal_column(f"'{2**48 - 1}'")
    return func.int8or(rank, func.int8and(hashed, low_bits), type_=BigInteger)


def _joined_to(mapper: Mapper[Any], column: Column[Any]) -> Iterator[ColumnElement[Any]]:
    """The columns that the joins between a model and its base classes equate with `column`."""
    joins = (each.inherit_condition for each in mapper.iterate_to_root())
    for part in (part for join in joins if join is not None for part in visitors.iterate(join)):
        if isinstance(part, BinaryExpression) and part.operator is operators.eq:
            for one, other in ((part.left, part.right), (part.right, part.left)):
                if one.shares_lineage(column):
                    yield other


def columns_of(model: Any) -> QueueColumns:
    """The column map of a model that uses either mixin."""
    columns = vars(model).get(COLUMN_MAP) if isinstance(model, type) else None
    if isinstance(columns, QueueColumns):
        return columns
    is_mapped = isinstance(inspect(model, raiseerr=False), Mapper)
    raise DefinitionError(
        f"{model.__name__} is not a queue: add QueueMixin or JobMixin to its base classes"
        if is_mapped
        else f"Expected a mapped class that uses QueueMixin or JobMixin, not {model!r}"
    )


C = TypeVar("C", bound=QueueColumns)
P = ParamSpec("P")
R = TypeVar("R")


def per_model(build: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """Build a statement once per model and arguments, and let it go with the model."""

    def cached(columns: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        key = (build, *args, *kwargs.items())
        if key not in columns.statements:
            columns.statements[key] = build(columns, *args, **kwargs)
        statement: R = columns.statements[key]
        return statement

    return cached
