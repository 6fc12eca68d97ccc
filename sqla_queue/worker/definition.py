"""What a `JobQueue` or `RowQueue` has been told: its table, engines, handlers and hooks.

A queue keeps this in `_definition`, which is hidden from users but read across the library.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sqlalchemy.orm import Session

from sqla_queue.binds import Binds
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.connections.translated import TranslatedConnection
from sqla_queue.db.expressions import Condition
from sqla_queue.db.tenancy import Tenancy
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.environment import Environment, Host, StepHook
from sqla_queue.handling.handler import Handler
from sqla_queue.handling.managers import Manager
from sqla_queue.handling.observers import ObservedRunner, Observer
from sqla_queue.handling.runner import Runner
from sqla_queue.jobs.declared_hooks import DeclaredHooks
from sqla_queue.jobs.headers import TRACE_HEADERS
from sqla_queue.jobs.labels import Labelling
from sqla_queue.schedules.declared import Cron
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.task import Task
from sqla_queue.worker.settings import WorkerSettings

Lifespan = Callable[[], Manager]
PeriodicCall = Callable[[ServiceConnection], float]
"""Quick work that a worker does before its first claim and then from time to time.

It returns the seconds until it is due again.
"""
Sign = Callable[["QueueDefinition", WorkerSettings], Condition]
"""Gives a cheap condition without parameters, which holds when a periodic call has work."""


@dataclass(frozen=True)
class Paced:
    """A periodic call, with how a queue that has `schemas=` may spare its idle tenants the call.

    A call that is not wrapped in this gets the defaults. See `worker/tenants/chores.py`.
    """

    call: PeriodicCall
    sign: Sign | None = None
    rest: float = 2.0
    """Without its sign, the call rests for this many seconds for each tenant that there is."""
    is_first: bool = True
    """Whether it has to be made before a tenant's first claim, even without its sign."""
    lingers: float = 0.0
    """Seconds for which it keeps its pace after its sign has gone."""
    is_needed: Callable[[], bool] = lambda: False
    """Whether it keeps its pace for a reason that takes no query."""

    def __call__(self, database: ServiceConnection) -> float:
        return self.call(database)


@dataclass(eq=False)
class QueueDefinition:
    columns: QueueColumns
    binds: Binds
    labelling: Labelling | None = None
    aging: float | None = None
    handlers: dict[str, Handler] = field(default_factory=dict)
    around: list[AroundHook] = field(default_factory=list)
    around_step: list[StepHook] = field(default_factory=list)
    observers: tuple[Observer, ...] = ()
    lifespan: Lifespan | None = None
    periodic: list[Callable[[], PeriodicCall]] = field(default_factory=list)
    """Each makes a call for one worker and one tenant, so that the call can keep its own place."""
    tasks: dict[str, Task[..., ..., Any]] = field(default_factory=dict)
    crons: dict[str, Cron] = field(default_factory=dict)
    dead_hooks: DeclaredHooks | None = None
    commits: bool = False
    scoped: bool = False
    trace_headers: set[str] = field(default_factory=lambda: set(TRACE_HEADERS))
    """Headers that differ for every job, and so are ignored when jobs are grouped in batches."""
    host: Host = field(default_factory=Host)
    tenancy: Tenancy | None = None
    schema: str | None = None
    """Set in the copy that stands for one tenant."""

    def in_schema(self, schema: str) -> Self:
        return replace(self, schema=schema)

    def reach(self, database: ServiceConnection) -> ServiceConnection:
        """A service's connection, as it leads to this queue's tables or this tenant's."""
        if self.tenancy is None or self.schema is None:
            return database
        return TranslatedConnection(database, self.tenancy, self.schema)

    def list_schemas(self, database: ServiceConnection) -> list[str]:
        assert self.tenancy
        with (self.binds.application or nullcontext)(), ExitStack() as stack:
            # A function that takes no session costs no statement.
            return self.tenancy.names(lambda: Session(stack.enter_context(database.transaction())))

    def hosted_by(self, host: Host) -> Self:
        """A copy for one worker or one `drain()`, which a later `bind()` leaves as it is."""
        self.binds.require()
        application = self.binds.application
        first: list[AroundHook] = [lambda _: application()] if application else []
        return replace(self, host=host, around=first + self.around)

    @property
    def has_async_handlers(self) -> bool:
        return any(handler.is_async for handler in self.handlers.values())

    @property
    def may_await(self) -> bool:
        """Whether it may need an event loop. A hook or a lifespan shows that only when called."""
        return bool(self.has_async_handlers or self.around or self.lifespan)

    @property
    def expiries(self) -> dict[str, float]:
        """The seconds of `expires=`, by task."""
        return {name: each.expires for name, each in self.handlers.items() if each.expires}

    def runner(self, handler: Handler, hooks: list[AroundHook], environment: Environment) -> Runner:
        return (ObservedRunner if self.observers else Runner)(handler, hooks, environment)

    def environment(self, open_session: Callable[[], Any], *, is_async: bool) -> Environment:
        return Environment(
            columns=self.columns,
            host=self.host,
            open_session=open_session,
            is_async=is_async,
            commits=self.commits,
            scoped=self.binds.scoped if self.scoped else (),
            trace_headers=self.trace_headers,
            around_step=self.around_step,
            has_hooks=bool(self.around),
        )
