"""The options that pick jobs out, shared by list, retry, cancel and discard."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import click

from sqla_queue.operations.reading.filters import STATES, state_of

_OPTIONS = [
    click.option("--status", "-s", help=f"One of {', '.join(STATES)}."),
    click.option("--task", "-t", help="Only this task's jobs."),
    click.option("--queue", "-q", help="Only this named queue's jobs."),
    click.option("--error", "-e", help="Only jobs whose last error contains this text."),
    click.option("--pattern", "error_pattern", help="Only this error, as `dead` prints it."),
    click.option(
        "--where",
        "-w",
        multiple=True,
        metavar="COLUMN=VALUE",
        help="Only jobs with this value, or with none if it is left empty. Repeatable.",
    ),
]


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `wanted`, a `JobFilter` of what was asked for."""

    @wraps(command)
    def with_filter(*, where: tuple[str, ...], **options: Any) -> None:
        given = {name: options.pop(name) for name in ("status", "task", "queue", "error")}
        given["error_pattern"] = options.pop("error_pattern")
        for name in ("task", "queue", "error"):
            if given[name] == "":  # an unset shell variable must not widen a discard
                raise click.UsageError(f"--{name} is empty")
        if given["status"] is not None:
            given["status"] = state_of(given["status"])
        given["columns"] = column_values(where) or None
        wanted = {name: value for name, value in given.items() if value is not None}
        command(wanted=wanted, **options)

    decorated: Callable[..., None] = with_filter
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def column_values(words: Iterable[str]) -> dict[str, str | None]:
    return {name: value or None for name, value in assignments(words).items()}


def assignments(words: Iterable[str]) -> dict[str, str]:
    """From words such as `tenant_id=7`."""
    values: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or not name.strip():
            raise click.UsageError(f"Expected NAME=VALUE, not {word!r:.80}")
        if name.strip() in values:
            raise click.UsageError(f"{name.strip()} is given twice")
        values[name.strip()] = value
    return values
