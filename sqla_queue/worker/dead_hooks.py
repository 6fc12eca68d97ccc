"""`@task.on_dead` and `@jobs.on_dead`: declaring the hooks, and a worker's regular part in them."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

from sqla_queue import options as check
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.errors import DefinitionError
from sqla_queue.handling.context import AsyncContext, Context
from sqla_queue.handling.dead_hooks import QueueHookHandler, TaskHookHandler
from sqla_queue.handling.handler import Handler, HandlerOptions
from sqla_queue.jobs.dead_hooks import Search
from sqla_queue.jobs.declared_hooks import DeadHook, DeclaredHooks
from sqla_queue.worker.definition import QueueDefinition

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", Context[Any], AsyncContext[Any])

_SEARCH_EVERY = 5.0


class HookOptions(HandlerOptions, total=False):
    name: str
    """The task of the hook's jobs."""
    queue: str
    """The dead job's by default, as is the priority."""
    priority: int


class HookDecorator(Protocol[P]):
    """Takes a function of `P`, after an optional context."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[C, P], R], /
    ) -> Callable[Concatenate[C, P], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...


class OnDead(Protocol[P]):
    """A `HookDecorator` that can also be given options first."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[C, P], R], /
    ) -> Callable[Concatenate[C, P], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...
    @overload
    def __call__(self, /, **options: Unpack[HookOptions]) -> HookDecorator[P]: ...


def on_dead(definition: QueueDefinition, task: Handler | None) -> OnDead[...]:
    """The decorator for the hooks of one task, or with `None` for those of all."""

    def decorate(function: Any = None, /, **options: Unpack[HookOptions]) -> Any:
        check.known(options, HookOptions, "hook")

        def register(function: Callable[..., R]) -> Callable[..., R]:
            _declare(definition, task, function, options)
            return function

        return register if function is None else register(function)

    return decorate


def _declare(
    definition: QueueDefinition,
    task: Handler | None,
    function: Callable[..., Any],
    options: HookOptions,
) -> None:
    if not callable(function) or hasattr(function, "on_dead"):
        raise DefinitionError(f"on_dead makes a plain function a hook, and {function!r} is none")
    usual = f"{task.name}.on_dead" if task else f"on_dead.{getattr(function, '__name__', 'hook')}"
    name = options.get("name", usual)
    if name in definition.handlers:
        raise DefinitionError(f"{name!r} is taken: give this hook another with on_dead(name=...)")
    handler = (
        TaskHookHandler(function, name, options, task)
        if task
        else QueueHookHandler(function, name, options)
    )
    queue = check.name(options["queue"], "queue") if "queue" in options else None
    priority = check.priority(options["priority"]) if "priority" in options else None
    declared = definition.dead_hooks
    assert declared is not None
    if not declared.hooks:
        definition.periodic.append(lambda: _Upkeep(declared))
    declared.add(DeadHook(name, (task.name, *task.aliases) if task else None, queue, priority))
    definition.handlers[name] = handler
    if task and "name" not in options:  # the hook's name changed with its task's
        handler.aliases = tuple(f"{alias}.on_dead" for alias in task.aliases)
        definition.handlers |= dict.fromkeys(handler.aliases, handler)


class _Upkeep:
    """The periodic call that keeps the hooks recorded, and finds the deaths that missed them."""

    def __init__(self, declared: DeclaredHooks) -> None:
        self._declared = declared
        self._search = Search(declared.columns)

    def __call__(self, database: ServiceConnection) -> float:
        with database.transaction() as connection:
            if not self._declared.record(connection):
                self._declared.forget_old_entries(connection)
        with database.transaction() as connection:
            return 0.0 if self._search.step(connection) else _SEARCH_EVERY
