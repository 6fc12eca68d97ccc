"""The options that pick jobs out, shared by list, retry, cancel and discard."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.output import say
from sqla_queue.cli.parameters import column_option
from sqla_queue.cli.spelling import doubt
from sqla_queue.monitoring.states import declared_queues
from sqla_queue.operations.reading.filters import STATES, TEXT_FIELDS, Search, state_of
from sqla_queue.worker.definition import definition_of

_OPTIONS = [
    click.option("--status", "-s", help=f"One of {', '.join(STATES)}."),
    click.option("--task", "-t", help="Only this task's jobs."),
    click.option("--queue", "-q", help="Only this named queue's jobs."),
    click.option("--error", "-e", help="Only jobs whose last error contains this text."),
    click.option("--error-pattern", help="Only this error, as `dead` prints it."),
    column_option("Only jobs with this value"),
]


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `search`, a `Search` of what was asked for."""

    @wraps(command)
    def with_search(*, columns: tuple[tuple[str, str], ...], **options: Any) -> None:
        given = {name: options.pop(name) for name in TEXT_FIELDS}
        for name, value in given.items():
            if value == "":  # an unset shell variable must not widen a discard
                raise click.UsageError(f"--{name.replace('_', '-')} is empty")
        given["status"] = given["status"] and state_of(given["status"])
        command(search=Search(**given, columns=columns), **options)

    decorated: Callable[..., None] = with_search
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def warn_of_typos(queue: BaseQueue, task: str | None, named_queue: str | None) -> None:
    doubts = (
        doubt("task", task, definition_of(queue).handlers),
        doubt("queue", named_queue, declared_queues(queue)),
    )
    for message in filter(None, doubts):
        say(f"Warning: {message}", stderr=True)
