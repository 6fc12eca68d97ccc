"""A task, as those who enqueue it see it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack

from sqlalchemy.orm import Session

from sqla_queue.codec.arguments import Snapshot
from sqla_queue.db.sessions import connection_for
from sqla_queue.jobs import buffer, bulk
from sqla_queue.jobs.declared_hooks import DeclaredHooks
from sqla_queue.jobs.enqueue import NewJob
from sqla_queue.jobs.handles import JobBatch, JobHandle
from sqla_queue.jobs.headers import EnqueueHook, headers_for
from sqla_queue.jobs.key_function import key_function
from sqla_queue.jobs.labels import Labelling
from sqla_queue.jobs.options import JobOptions, JobTemplate, build_template, overridden

if TYPE_CHECKING:
    from sqla_queue.handling.handler import Handler
    from sqla_queue.worker.dead_hooks import OnDead

P = ParamSpec("P")
Called = ParamSpec("Called")
R = TypeVar("R")


class Enqueueable(Generic[P]):
    """A task with its options. `P` are the arguments that `enqueue()` takes for it."""

    _dead_hooks: DeclaredHooks | None = None
    _converts_calls = False
    """Whether `_bind()` does more than name the positional arguments."""

    def __init__(
        self,
        handler: "Handler",
        labelling: Labelling,
        hooks: Sequence[EnqueueHook],
        options: JobOptions,
    ) -> None:
        self._handler = handler
        self._labelling = labelling
        self._hooks = hooks
        self._options = options
        self._checks: list[Callable[[bytes, dict[str, str] | None], None]] = []
        """These may refuse a job by its payload and headers. Copies by `using()` share the list."""
        self._template = self._template_for(options)
        self._key_of = key_function(handler, options.get("unique"))

    @property
    def name(self) -> str:
        """What jobs call the task."""
        return self._handler.name

    @property
    def queue(self) -> str:
        """The named queue that its jobs go to."""
        return str(self._template.values["queue"])

    def using(self, **options: Unpack[JobOptions]) -> Self:
        """The same task with other options, for one enqueue or many."""
        merged = overridden(self._options, options)
        changed = copy.copy(self)
        changed._options = merged
        changed._template = self._template_for(merged)
        if "unique" in options:
            changed._key_of = key_function(self._handler, options["unique"])
        # `after` may have been an iterator, which the template has now used up.
        merged["after"] = changed._template.after
        return changed

    def _template_for(self, options: JobOptions) -> JobTemplate:
        return build_template(self._labelling, self.name, options, self._handler.aliases)

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
        """The arguments of a call, as the codec of `_resolved()` takes them."""
        return self._handler.bind(args, kwargs)

    def _resolved(self) -> "Enqueueable[...]":
        """The task whose jobs this makes, which differs only for one that is known by name."""
        return self

    def _headers(self) -> dict[str, str] | None:
        return headers_for(self._hooks, self.name, self.queue) if self._hooks else None

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


class Task(Enqueueable[P], Generic[P, Called, R]):
    """What `@jobs.task` returns. It is still called, and inspected, as the function that it was."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[Called, R]
    on_dead: "OnDead[P]"
    """Have a function run, as a job, for each job of this task that dies, with its arguments."""

    def __call__(self, /, *args: Called.args, **kwargs: Called.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)


# These are functions and not methods, so that a task shows users only what is meant for them.


def add_job(
    session: Session, task: Enqueueable[...], args: Sequence[object], kwargs: Mapping[str, object]
) -> JobHandle:
    """Put one job in the session's buffer."""
    call, task = task._bind(args, kwargs), task._resolved()
    handler, template = task._handler, task._template
    template.check_columns()
    arguments = handler.codec.snapshot(call)
    if arguments.instances:
        arguments.check_session(session)
    if template.after:
        template.check_parents(reversed(buffer.entries(session)))
    job = NewJob(template, arguments, JobHandle(handler.name), task._headers())
    for check in task._checks:
        check(arguments.encoded, job.headers)
    if task._key_of:
        # The function may read the id of a row, which a new one only gets in the flush.
        job.key = task._key_of(call) if arguments.has_keys else partial(task._key_of, call)
    job.dead_hooks = task._dead_hooks
    buffer.add(session, job)
    return job.handle


def add_jobs(
    session: Session, task: Enqueueable[...], calls: Iterable[Mapping[str, Any]]
) -> JobBatch:
    """Insert one job for each dict of arguments, at once."""
    if task._handler.batch_size or task._converts_calls:
        calls = map(partial(task._bind, ()), calls)
    task = task._resolved()
    handler, template = task._handler, task._template
    template.check_columns()
    if task._dead_hooks and task._dead_hooks.hooks:
        task._dead_hooks.record_now_and_then(connection_for(session, template.columns))

    def snapshot(call: Mapping[str, object]) -> Snapshot:
        arguments = handler.codec.snapshot(call)
        arguments.check_session(session)
        return arguments

    def checked(call: Mapping[str, Any]) -> Mapping[str, Any]:
        for check in task._checks:
            check(handler.codec.snapshot(call).encoded, headers)
        return call

    headers, key_of = task._headers(), task._key_of
    if task._checks:
        calls = map(checked, calls)
    return bulk.enqueue_many(session, template, handler.codec, calls, snapshot, headers, key_of)
