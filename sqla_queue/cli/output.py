"""Plain lines, JSON and questions. Only commands with tables need `terminal`, and with it Rich."""

import json
import sys
from typing import Any

import click
import msgspec

from sqla_queue.monitoring.formatting import printable


def say(message: object, *, stderr: bool = False) -> None:
    click.echo(printable(message), err=stderr)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Print dataclasses, times and the like as JSON, in ASCII, so that it is safe to look at."""
    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str, str_keys=True), indent=indent))


def confirm(deed: str) -> None:
    """Ask before `deed`, as in "discard 3 jobs", and end the command if the answer is no."""
    if not sys.stdin.isatty():
        raise click.UsageError(f"This would {deed}. Pass --yes to go ahead")
    click.confirm(f"Really {printable(deed)}?", abort=True, err=True)
