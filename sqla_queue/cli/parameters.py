"""Options and types of parameter that several commands share."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import wraps
from typing import Any

import click

from sqla_queue.cli.application import Command
from sqla_queue.errors import ArgumentError
from sqla_queue.queries.filters import STATES, TEXT_FIELDS, Search, state_of
from sqla_queue.queries.parsing import duration_from_text


class DurationType(click.ParamType):  # type: ignore[type-arg]  # generic only in later Clicks
    """Seconds as a float, from `30`, `30s`, `5m`, `1.5h` or `7 days`."""

    name = "duration"

    def __init__(self, *, positive: bool) -> None:
        self._positive = positive

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = duration_from_text(str(value))
        except ArgumentError as error:
            self.fail(str(error), param, ctx)
        if self._positive and not seconds:
            self.fail("it must be more than zero", param, ctx)
        return seconds


def _moment(typed: str) -> datetime:
    # Older Clicks would drop the message of a ValueError.
    try:
        moment = datetime.fromisoformat(typed.strip())
    except ValueError:
        raise click.BadParameter(f"{typed!r} is not a time such as 2030-01-31T09:30Z") from None
    if moment.tzinfo is None:
        raise click.BadParameter(
            f"say which time zone {typed} is in, by adding Z or an offset like +01:00"
        )
    return moment


DURATION = DurationType(positive=False)
POSITIVE_DURATION = DurationType(positive=True)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
run_at_option = click.option(
    "--run-at", type=_moment, metavar="TIME", help="As in 2030-01-31T09:30Z."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def column_option(meaning: str) -> Callable[[Command], Command]:
    """Gives the command `columns`, pairs of a name and a value."""
    return click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="COLUMN=VALUE",
        callback=lambda _, __, words: tuple(assignments(words).items()),
        help=f"{meaning}, which may be null. Repeatable.",
    )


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


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `search`, a `Search` of what was asked for."""

    @wraps(command)
    def with_search(*, columns: tuple[tuple[str, str], ...], **others: Any) -> None:
        given = {name: others.pop(name) for name in TEXT_FIELDS}
        for name, value in given.items():
            # An unset shell variable gives an empty value. Ignoring that filter would make a
            # discard apply to more jobs than were meant.
            if value == "":
                raise click.UsageError(f"--{name.replace('_', '-')} is empty")
        given["status"] = given["status"] and state_of(given["status"])
        command(search=Search(**given, columns=columns), **others)

    options = [
        click.option("--status", "-s", help=f"One of {', '.join(STATES)}."),
        click.option("--task", "-t", help="Only this task's jobs."),
        click.option("--queue", "-q", help="Only this named queue's jobs."),
        click.option("--error", "-e", help="Only jobs whose last error contains this text."),
        click.option("--error-pattern", help="Only this error, as `dead` prints it."),
        click.option(
            "--argument",
            "-a",
            metavar="TEXT",
            help="Only jobs with this among their arguments, such as an id or a mail address.",
        ),
        click.option("--flow", metavar="ID", help="Only the jobs of this job's flow."),
        column_option("Only jobs with this value"),
    ]
    decorated: Callable[..., None] = with_search
    for option in reversed(options):
        decorated = option(decorated)
    return decorated
