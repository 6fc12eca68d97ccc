"""Tracebacks as Python prints them, at a fraction of the cost when the same place fails again.

Formatting a frame reads and parses its source line, which takes longer than all the rest of a
failed job. In an outage thousands of jobs fail in one place, so the text of each stack is kept.
"""

import traceback
from collections.abc import Iterator
from traceback import StackSummary, TracebackException
from types import TracebackType

_MOST_KEPT = 200

_Frame = tuple[str, str, int, int]


class _FormattedStack(StackSummary):
    def __init__(self, head: TracebackType) -> None:
        frames = traceback.extract_tb(head)
        super().__init__(frames)
        self._lines = frames.format()

    def format(self, **_: object) -> list[str]:
        return self._lines


_stacks: dict[tuple[_Frame, ...], _FormattedStack] = {}


def formatted(error: BaseException) -> str:
    """The same as `"".join(traceback.format_exception(error))`."""
    summary = TracebackException.from_exception(error, limit=0, compact=True)
    pending: list[tuple[TracebackException | None, BaseException | None]] = [(summary, error)]
    while pending:
        part, raised = pending.pop()
        if part is None or raised is None:
            continue
        if raised.__traceback__:
            part.stack = _stack_of(raised.__traceback__)
        pending += [(part.__cause__, raised.__cause__), (part.__context__, raised.__context__)]
        if isinstance(raised, BaseExceptionGroup):
            pending += zip(part.exceptions or (), raised.exceptions, strict=False)
    return "".join(summary.format())


def _stack_of(head: TracebackType) -> _FormattedStack:
    if (stack := _stacks.get(place := tuple(_frames_from(head)))) is None:
        if len(_stacks) >= _MOST_KEPT:
            _stacks.clear()
        stack = _stacks[place] = _FormattedStack(head)
    return stack


def _frames_from(entry: TracebackType | None) -> Iterator[_Frame]:
    while entry:
        code = entry.tb_frame.f_code
        yield code.co_filename, code.co_name, entry.tb_lineno, entry.tb_lasti
        entry = entry.tb_next
