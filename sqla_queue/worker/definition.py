"""What a `JobQueue` or `RowQueue` has been told: its table, engines, handlers and hooks.

A queue keeps this in `_definition`, which is hidden from users but read across the library.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sqla_queue.binds import Binds
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.handling.environment import Environment
from sqla_queue.handling.handler import Handler
from sqla_queue.handling.runner import AroundHook
from sqla_queue.jobs.declared_hooks import DeclaredHooks
from sqla_queue.jobs.headers import TRACE_HEADERS
from sqla_queue.jobs.labels import Labelling
from sqla_queue.schedules.declared import Cron
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.task import Task

PeriodicCall = Callable[[ServiceConnection], float]
"""Quick work that a worker does before its first claim and then from time to time.

It returns the seconds until it is due again.
"""


@dataclass(eq=False)
class QueueDefinition:
    columns: QueueColumns
    binds: Binds
    labelling: Labelling | None = None
    aging: float | None = None
    handlers: dict[str, Handler] = field(default_factory=dict)
    around: list[AroundHook] = field(default_factory=list)
    periodic: list[PeriodicCall] = field(default_factory=list)
    tasks: dict[str, Task[..., ..., Any]] = field(default_factory=dict)
    crons: dict[str, Cron] = field(default_factory=dict)
    dead_hooks: DeclaredHooks | None = None
    commits: bool = False
    scoped: bool = False
    trace_headers: set[str] = field(default_factory=lambda: set(TRACE_HEADERS))
    """Headers that differ for every job, and so are ignored when jobs are grouped in batches."""

    @property
    def expiries(self) -> dict[str, float]:
        """The seconds of `expires=`, by task."""
        return {name: each.expires for name, each in self.handlers.items() if each.expires}

    def environment(self, open_session: Callable[[], Any], *, is_async: bool) -> Environment:
        return Environment(
            columns=self.columns,
            open_session=open_session,
            is_async=is_async,
            commits=self.commits,
            scoped=self.binds.scoped if self.scoped else (),
            trace_headers=self.trace_headers,
            has_hooks=bool(self.around),
        )
