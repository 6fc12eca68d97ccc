"""Printing. Text from jobs stays text: it cannot move the cursor or pass for Rich's markup."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sqla_queue.monitoring.messages import printable

_PIPE_WIDTH = 10_000


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup in strings, and cuts nothing short when it is piped."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _PIPE_WIDTH
    return made


def text(value: object, style: str = "", *, multiline: bool = False) -> Text:
    """`value` for Rich to show as it is. `None` is blank."""
    if isinstance(value, Text):
        return value
    return Text("" if value is None else printable(value, multiline=multiline), style)


def table(columns: Sequence[str | Column], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*map(text, row))
    return made


def say(message: object, *, stderr: bool = False) -> None:
    click.echo(printable(message), err=stderr)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Print dataclasses, times and the like as JSON, in ASCII, so that it is safe to look at."""
    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str, str_keys=True), indent=indent))
