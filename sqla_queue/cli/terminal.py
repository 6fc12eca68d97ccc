"""Tables and colours.

A job's text may hold escape codes or Rich's markup, so all values are shown literally.
"""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sqla_queue.monitoring.formatting import printable
from sqla_queue.monitoring.states import Badge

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
    # Long values wrap, because an id or a name that is cut short is of no use.
    headed = (Column(each, overflow="fold") if isinstance(each, str) else each for each in columns)
    made = Table(*headed, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        made.add_row(*map(text, row))
    return made


def badge(value: Badge) -> Text:
    return text(value.text, {"amber": "yellow", "grey": "dim"}.get(value.tone, value.tone))


def print_table(
    columns: Sequence[str | Column], rows: Sequence[Sequence[object]], *, empty: str
) -> None:
    console().print(table(columns, rows) if rows else empty)
