"""What the jobs of one queue share, in one worker or one `drain()`."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sqla_queue.handling.hot_rows import RowTurns
from sqla_queue.handling.sharing import Sharing
from sqla_queue.schema.columns import QueueColumns

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction

current_transaction: ContextVar["JobTransaction | None"] = ContextVar(
    "sqla_queue.job", default=None
)

StepHook = Callable[[str, str], AbstractContextManager[object]]
"""Takes a step's name and kind, and encloses its work and its commit. Replays don't enter it."""


@dataclass(eq=False)
class ConnectionUse:
    """What a worker's jobs are doing with connections, for health checks and `self_blocking.py`."""

    turns: RowTurns = field(default_factory=RowTurns)
    connected: set["JobTransaction"] = field(default_factory=set)
    waiting_since: dict[object, float] = field(default_factory=dict)
    """An entry for each job that is getting a connection from its pool."""


NO_STATE = object()


@dataclass(eq=False)
class Host:
    """What the worker, or the `drain()`, that runs a queue's jobs offers them."""

    loop: asyncio.AbstractEventLoop | None = None
    """Where async handlers, hooks and lifespans run."""
    is_stopping: Callable[[], bool] = lambda: False
    state: object = NO_STATE
    """What the queue's lifespan has yielded."""


@dataclass(eq=False, kw_only=True)
class Environment:
    """There is one for `def` handlers and one for `async def` handlers."""

    columns: QueueColumns
    host: Host
    open_session: Callable[[], Any]
    is_async: bool
    commits: bool
    """The queue's `commits=`, for handlers that have none of their own."""
    scoped: Collection[object]
    """The application's scoped sessions that stand for `ctx.session` in a handler."""
    trace_headers: Collection[str]
    has_hooks: bool
    """Whether the application has `around` hooks, which enclose a job's loads and its commit."""
    around_step: Sequence[StepHook] = ()
    connection_use: ConnectionUse = field(default_factory=ConnectionUse)
    sharing: Sharing | None = None
    reading_columns: set[str] = field(default_factory=set)
    """The tasks whose jobs have used `ctx.columns` or `ctx.enqueued_at`."""
    on_enqueue: Callable[[], None] = lambda: None
