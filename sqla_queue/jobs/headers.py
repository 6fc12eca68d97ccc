"""A job's headers: those that the library sets, and the hooks that add the application's."""

from collections.abc import Callable, Sequence

from sqla_queue.codec import jsonb
from sqla_queue.errors import ArgumentError
from sqla_queue.schema.columns import QueueColumns

TRACE_HEADERS = ("traceparent", "tracestate")

TICK_HEADER = "cron_tick"
KEY_HEADER = "event_key"

EnqueueHook = Callable[[str, str, dict[str, str]], None]
"""Called with the task's name, its queue, and headers to add to."""


def row_enqueue_hooks(c: QueueColumns) -> list[EnqueueHook]:
    """A row queue's hooks, kept on its table because `session.enqueue(row)` names no queue."""
    hooks: list[EnqueueHook] = c.table.info.setdefault("sqla_queue.enqueue_hooks", [])
    return hooks


def headers_for(hooks: Sequence[EnqueueHook], task: str, queue: str) -> dict[str, str] | None:
    headers: dict[str, str] = {}
    for hook in hooks:
        hook(task, queue, headers)
    if not headers:
        return None
    try:
        jsonb.encode(headers)
    except jsonb.Unstorable as error:
        raise ArgumentError(f"A header from an on_enqueue hook {error}") from None
    return headers
