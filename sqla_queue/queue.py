"""A model with `JobMixin`, and the tasks that its jobs run."""

from collections.abc import Callable, Collection
from functools import update_wrapper
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload
from zoneinfo import ZoneInfo

from sqlalchemy import Column, ColumnElement, TextClause
from sqlalchemy.orm import Session

from sqla_queue import options as check
from sqla_queue.base_queue import BaseQueue
from sqla_queue.binds import Bind, Binds
from sqla_queue.codec import jsonb
from sqla_queue.db.sessions import SessionMethod, connection_for
from sqla_queue.db.tenancy import Schemas
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.events.broker import Broker
from sqla_queue.events.groups import GroupRecord, group_records, remove_group
from sqla_queue.events.relay import DEFAULT_SIZE
from sqla_queue.events.topic import Bus, Topic
from sqla_queue.handling.context import AsyncContext, Context
from sqla_queue.handling.handler import BatchHandler, Handler, HandlerOptions
from sqla_queue.jobs import messages
from sqla_queue.jobs.aliases import checked_aliases
from sqla_queue.jobs.declared_hooks import DeclaredHooks
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.labels import Labelling
from sqla_queue.jobs.limits import Limit
from sqla_queue.jobs.options import Unique
from sqla_queue.named import NamedTask
from sqla_queue.queries.records import JobRecord
from sqla_queue.queries.selection import selection
from sqla_queue.schedules import stored
from sqla_queue.schedules.declared import Cron
from sqla_queue.schedules.stored import ScheduleOptions
from sqla_queue.schedules.ticker import Ticker
from sqla_queue.schedules.timing import Crontab
from sqla_queue.schema import JobColumns, JobMixin, columns_of
from sqla_queue.task import Enqueueable, Task
from sqla_queue.worker.dead_hooks import OnDead, on_dead
from sqla_queue.worker.definition import Paced, QueueDefinition
from sqla_queue.worker.tenants.signs import has_due_schedules

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", Context[Any], AsyncContext[Any])

_SCHEDULE_NAME = "A schedule's name"
_JOB_DEFAULTS = ("queue", "priority", "unique", "unique_until", "debounce", "debounce_max")


class TaskOptions(HandlerOptions, total=False):
    name: str
    """What jobs call the task. The function's name by default."""
    aliases: Collection[str]
    """Its former names, under which jobs may still wait."""
    queue: str
    priority: int
    unique: Unique
    unique_until: Literal["started", "finished"]
    debounce: Duration | None
    debounce_max: Duration | None
    limit: Limit
    cron: str
    timezone: str | ZoneInfo
    """The cron expression's. UTC by default."""


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[C, P], R], /
    ) -> Task[P, Concatenate[C, P], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, P, R]: ...


class JobQueue(BaseQueue):
    """The queue of a `JobMixin` model.

    `bind` is the application's engine or sessionmaker, sync or async. An application that has
    both kinds may give both, and a factory may leave them to `bind()`.

    With `fair_by`, a column's values take turns. With `aging`, a job gains one priority level for
    each such stretch that it waits. `commits` is the default for its tasks. With `scoped`, the
    scoped session given as `bind` is `ctx.session` inside a handler.

    With `schemas`, which are names or a function that gives them, the tables stand in each of
    those schemas, and a job goes to the one that its session translates to.
    """

    model: type[JobMixin]
    _columns: JobColumns

    def __init__(
        self,
        model: type[JobMixin],
        bind: Bind | None = None,
        *other_binds: Bind,
        fair_by: Any = None,
        aging: Duration | None = None,
        max_payload_size: int = jsonb.DEFAULT_MAX_SIZE,
        commits: bool = False,
        scoped: bool = False,
        schemas: Schemas | None = None,
    ) -> None:
        c = columns_of(model)
        if not isinstance(c, JobColumns):
            raise DefinitionError(f"{model.__name__} uses QueueMixin, so it needs a RowQueue")
        self._max_payload_size = check.count(max_payload_size, "max_payload_size")
        self._labelling = Labelling(c, _column(c, fair_by, "fair_by"))
        binds = Binds(c.mapper, other_binds if bind is None else [bind, *other_binds])
        definition = QueueDefinition(c, binds, self._labelling)
        super().__init__(definition, [], aging, commits, scoped, schemas)
        self.tasks = definition.tasks
        """The tasks, by name."""
        definition.periodic.append(
            lambda: Paced(Ticker(c, definition.tasks), has_due_schedules, rest=10, is_first=False)
        )
        definition.dead_hooks = self._dead_hooks = DeclaredHooks(c)
        self.on_dead: OnDead[[JobRecord]] = on_dead(definition, None)
        """Have a function run, as a job, for each job that dies. It takes that job's record."""
        hooks, size = self._enqueue_hooks, self._max_payload_size
        self._bus = Bus(definition, self._labelling, hooks, size, self._add)
        self.topics = self._bus.topics
        """The topics, by name."""

    @overload
    def task(
        self, function: Callable[Concatenate[C, P], R], /
    ) -> Task[P, Concatenate[C, P], R]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Make a function a task. It may take a `Context`, or an `AsyncContext`, first."""

        def register(function: Callable[..., Any]) -> Task[..., ..., Any]:
            name = _name(function, options)
            return self._add(Handler(function, name, options, self._max_payload_size), options)

        return register if function is None else register(function)

    @overload
    def batch_task(self, function: Callable[..., R], /) -> Task[..., ..., R]: ...
    @overload
    def batch_task(
        self, /, *, size: int = 100, **options: Unpack[TaskOptions]
    ) -> Callable[[Callable[..., R]], Task[..., ..., R]]: ...
    def batch_task(
        self, function: Any = None, /, *, size: int = 100, **options: Unpack[TaskOptions]
    ) -> Any:
        """Make a function a task that takes a list of up to `size` items, one from each job."""

        def register(function: Callable[..., R]) -> Task[..., ..., R]:
            name = _name(function, options)
            handler = BatchHandler(function, name, options, self._max_payload_size)
            handler.batch_size = check.count(size, "size")
            return self._add(handler, options)

        return register if function is None else register(function)

    @overload
    def topic(
        self, name: str, event_type: type[R], *, key: Callable[[R], check.FlowKey] | None = None
    ) -> Topic[R]: ...
    @overload
    def topic(
        self,
        name: str,
        event_type: Any = None,
        *,
        key: Callable[[Any], check.FlowKey] | None = None,
    ) -> Topic[Any]: ...
    def topic(self, name: str, event_type: Any = None, *, key: Any = None) -> Topic[Any]:
        """A durable topic. `key` gives each event a key, within which order is kept."""
        return self._bus.topic(name, event_type, key)

    def named(self, name: str) -> NamedTask:
        """A task to enqueue by its name, with keyword arguments, where its code may be missing."""
        size = self._max_payload_size
        return NamedTask(name, self._labelling, self._enqueue_hooks, size, self._find)

    def relay(self, queue: str, broker: Broker, *, size: int = DEFAULT_SIZE) -> None:
        """Forward the jobs of the tasks declared on `queue` to a broker, to be run there."""
        self._bus.relay(queue, broker, size)

    @SessionMethod
    def send(self, session: Session, name: str, message: object = None, *, to: Any) -> int:
        """Leave a message for `ctx.wait_for()`, and return how many live jobs it has reached.

        `to` is a job, several, or a condition on the job model.
        """
        if to is None:
            raise ArgumentError("to= takes a job, several, or a condition on the job model")
        c, is_condition = self._columns, isinstance(to, ColumnElement | TextClause | bool)
        chosen = selection(session, c, None if is_condition else to, to if is_condition else None)
        return messages.send(session, c, name, message, chosen, self._max_payload_size)

    @SessionMethod
    def schedule(
        self,
        session: Session,
        name: str,
        task: Enqueueable[...],
        **options: Unpack[ScheduleOptions],
    ) -> None:
        """Add or change the schedule of this name. Only a new timing moves its next tick."""
        if not (isinstance(task, Enqueueable) and task._template.columns.table is self.table):
            raise ArgumentError(
                f"Cannot schedule {task!r:.80}. Pass a task of this queue, without calling it, "
                "or jobs.named(...) for one whose code is elsewhere"
            )
        self._refuse_cron_task(check.name(name, _SCHEDULE_NAME))
        plain, traces = self._find(task.name), self._definition.trace_headers
        stored.schedule(session, name, task, options, plain=plain, trace_headers=traces)

    @SessionMethod
    def unschedule(self, session: Session, name: str) -> bool:
        """Remove a schedule, and return whether there was one. The jobs of past ticks stay."""
        connection, name = connection_for(session, self._columns), check.name(name, _SCHEDULE_NAME)
        if not (was_stored := stored.unschedule(connection, self._columns, name)):
            self._refuse_cron_task(name)
        return was_stored

    @SessionMethod
    def run_schedule(self, session: Session, name: str) -> JobHandle:
        """Enqueue a schedule's job now, as an extra tick. Its next tick stays as it is."""
        connection = connection_for(session, self._columns)
        if cron := self._definition.crons.get(check.name(name, _SCHEDULE_NAME)):
            return cron.run_now(connection)
        return stored.run_now(connection, self._columns, name, self.named)

    @SessionMethod
    def groups(self, session: Session) -> list[GroupRecord]:
        """The consumer groups of all topics, with their lag."""
        return group_records(session, self._columns, self._bus.groups)

    @SessionMethod
    def remove_group(self, session: Session, topic: str, group: str) -> int:
        """Stop delivering to a group, drop the jobs that it has left, and return how many."""
        return remove_group(session, self._columns, self._bus.groups, topic, group)

    def _refuse_cron_task(self, name: str) -> None:
        if name in self._definition.crons:
            raise ArgumentError(
                f"The schedule {name!r} is declared in code. Remove cron= from that task, "
                "or give a stored schedule another name"
            )

    def _find(self, name: str) -> Task[..., ..., Any] | None:
        """The task with this name or alias."""
        handler = self._definition.handlers.get(name)
        return self.tasks.get(handler.name) if handler else None

    def _refuse_taken(self, name: str) -> None:
        if taken := self._find(name):
            known_as = "named" if taken.name == name else f"{taken.name!r} with the alias"
            raise DefinitionError(
                f"{taken.__module__} already has a task {known_as} {name!r}: "
                "give one of them another with name=..., or remove the alias"
            )
        if name in self._definition.handlers:
            raise DefinitionError(f"{name!r} names a dead hook: pass another name=...")

    def _add(self, handler: Handler, options: TaskOptions) -> Task[..., ..., Any]:
        check.known(options, TaskOptions, "task")
        handler.aliases = checked_aliases(handler.name, options.get("aliases", ()))
        names = (handler.name, *handler.aliases)
        for name in names:
            self._refuse_taken(name)
        schedule = _schedule(handler, options)
        handler.limit = options.get("limit")
        if not isinstance(handler.limit, Limit | None):
            raise DefinitionError("limit= takes a Limit, such as Limit(running=3)")
        limit_key = _column(self._columns, handler.limit and handler.limit.by, "A Limit's by")
        defaults: Any = {name: value for name, value in options.items() if name in _JOB_DEFAULTS}
        defaults |= {"max_attempts": handler.max_attempts, "expires": handler.expires}
        if handler.limit or handler.batch_size:
            self._labelling.own_lanes |= dict.fromkeys(names, limit_key)
        if handler.limit:
            self._labelling.limited.update(names)
        task: Task[..., ..., Any] = Task(handler, self._labelling, self._enqueue_hooks, defaults)
        update_wrapper(task, handler.function, updated=())
        task.on_dead, task._dead_hooks = on_dead(self._definition, handler), self._dead_hooks
        self.tasks[handler.name] = task
        self._definition.handlers |= dict.fromkeys(names, handler)
        self._bus.task_added(task)
        if schedule:
            task._template.check_columns()
            self._definition.crons[task.name] = Cron(self._columns, task, schedule)
        return task


def _name(function: object, options: TaskOptions) -> str:
    if not callable(function):
        raise DefinitionError(f"Options go by keyword, as in @jobs.task(name={function!r})")
    name = options.get("name", getattr(function, "__name__", "<lambda>"))
    if name == "<lambda>":
        raise DefinitionError(f"{function!r} has no name for its jobs to use: pass name=...")
    return str(name)


def _schedule(handler: Handler, options: TaskOptions) -> Crontab | None:
    if "cron" not in options:
        if "timezone" in options:
            raise DefinitionError("timezone= goes with cron=")
        return None
    if handler.requires_arguments:
        raise DefinitionError(
            f"Cron task {handler.name!r} is called with no arguments but needs some. "
            "Use jobs.schedule(..., arguments=...) instead"
        )
    return Crontab.parse(options["cron"], options.get("timezone", "UTC"))


def _column(c: JobColumns, given: Any, option: str) -> Column[Any] | None:
    if given is None:
        return None
    column = getattr(given, "expression", given)
    if isinstance(column, Column) and column.table is c.table:
        return c.table.c[column.key]
    model = c.mapper.class_.__name__
    raise DefinitionError(f"{option} takes a column of the job model, such as {model}.tenant_id")
