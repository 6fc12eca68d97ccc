"""`sqla-queue tasks`, which lists what the application declares, without a database."""

from typing import Any

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import whole_queues_argument
from sqla_queue.cli.output import print_json
from sqla_queue.cli.parameters import json_option
from sqla_queue.handling.handler import Handler
from sqla_queue.monitoring.formatting import format_duration
from sqla_queue.schema.columns import DEFAULT_QUEUE

_TITLES = ["Task", "Queue", "Attempts", "Retries on", "Timeout", "Expires", "Dead hooks"]


@click.command("tasks")
@whole_queues_argument
@json_option
def tasks_command(queues: list[BaseQueue], as_json: bool) -> None:
    """List the tasks, and how each fails and gives up.

    \b
    Example:
      sqla-queue tasks shop:jobs
    """
    documents = [document for queue in queues for document in _documents(queue)]
    if as_json:
        print_json(documents)
    else:
        terminal.print_table(_TITLES, list(map(_row, documents)), empty="There are no tasks.")


def _documents(queue: BaseQueue) -> list[dict[str, Any]]:
    definition = queue._definition
    hooks = definition.dead_hooks.hooks if definition.dead_hooks else []
    handlers = {handler.name: handler for handler in definition.handlers.values()}

    def document(name: str, handler: Handler) -> dict[str, Any]:
        listed = handler.retry_on.listed
        return {
            "table": queue.table.fullname,
            "task": name,
            "queue": definition.tasks[name].queue if definition.tasks else DEFAULT_QUEUE,
            "max_attempts": handler.max_attempts,
            "retry_on": listed and [each.__name__ for each in listed],
            "timeout": handler.timeout,
            "expires": handler.expires,
            "on_dead": [hook.name for hook in hooks if hook.hears_of(name)],
        }

    names = handlers.keys() - {hook.name for hook in hooks}
    return [document(name, handlers[name]) for name in sorted(names)]


def _row(task: dict[str, Any]) -> list[object]:
    retried = "any error" if task["retry_on"] is None else ", ".join(task["retry_on"]) or "Retry"
    times = (task[name] and format_duration(task[name]) for name in ("timeout", "expires"))
    hooks = ", ".join(task["on_dead"])
    return [task["task"], task["queue"], task["max_attempts"], retried, *times, hooks]
