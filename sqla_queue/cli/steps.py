"""A job's steps, as `sqla-queue show` prints them."""

import json
from collections.abc import Sequence
from datetime import datetime

from rich.table import Column, Table

from sqla_queue.cli import terminal
from sqla_queue.monitoring.formatting import counted, first_line, format_duration, listed, relative
from sqla_queue.queries.steps import StepRecord

_FIRST, _LAST = 10, 40
_LONGEST_RESULT = 200
_STYLES = {"done": "green", "failed": "red", "waiting": "cyan"}


def awaited(step: StepRecord, now: datetime) -> str:
    """What a job that sleeps in this step waits for."""
    end = step.wake_at and relative(step.wake_at, now)
    if step.kind == "sleep":
        return f"the end of the sleep {step.name!r}, {end}"
    if step.kind == "wait_for":
        return f"a message {step.name!r}, {f'which times out {end}' if end else 'with no timeout'}"
    return f"the children of {step.name!r}: {_children(step)}"


def table(steps: Sequence[StepRecord], now: datetime) -> Table:
    """Of very many steps, it has the first and the last."""
    if (hidden := len(steps) - _FIRST - _LAST) > 1:
        gap = ["...", *[None] * 4, f"{counted(hidden, 'more step')}, which --json lists"]
        rows = [*_rows(steps[:_FIRST], now), gap, *_rows(steps[-_LAST:], now)]
    else:
        rows = _rows(steps, now)
    whole = (Column(title, no_wrap=True) for title in ("Kind", "Status", "Began", "Took"))
    return terminal.table(["Step", *whole, "Result"], rows)


def _rows(steps: Sequence[StepRecord], now: datetime) -> list[Sequence[object]]:
    return [
        [
            step.name if step.occurrence == 1 else f"{step.name} #{step.occurrence}",
            step.kind,
            terminal.text(step.status, _STYLES[step.status]),
            relative(step.started_at, now),
            step.finished_at and format_duration(step.finished_at - step.started_at),
            _outcome(step),
        ]
        for step in steps
    ]


def _outcome(step: StepRecord) -> str | None:
    if step.error:
        return first_line(step.error)
    if step.result is None:
        return _children(step) if step.children else None
    result = json.dumps(step.result, ensure_ascii=False)
    return result if len(result) <= _LONGEST_RESULT else f"{result[:_LONGEST_RESULT]}..."


def _children(step: StepRecord) -> str:
    return f"{'job' if len(step.children) == 1 else 'jobs'} {listed(step.children)}"
