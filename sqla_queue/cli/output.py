"""Plain lines, JSON and questions. Only commands with tables need `terminal`, and with it Rich."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import click
import msgspec

from sqla_queue.jobs.handles import JobHandle
from sqla_queue.monitoring.formatting import printable


def say(message: object, *, stderr: bool = False) -> None:
    click.echo(printable(message), err=stderr)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Print dataclasses, times and the like as JSON. It is ASCII, so it is safe in a terminal."""
    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str, str_keys=True), indent=indent))


def print_result(document: object, sentence: str, *, as_json: bool) -> None:
    if as_json:
        print_json(document)
    else:
        say(sentence)


def exit_if_skipped(reasons: Mapping[str, str]) -> None:
    """Say why each of these jobs was left alone, and fail if any was."""
    for job_id, reason in reasons.items():
        say(f"Error: Job {job_id} {reason}", stderr=True)
    if reasons:
        sys.exit(1)


def confirm(action: str) -> None:
    """Ask before an action such as "discard 3 jobs", and end the command if the answer is no."""
    if not sys.stdin.isatty():
        raise click.UsageError(f"This would {action}. Pass --yes to go ahead")
    click.confirm(f"Really {printable(action)}?", abort=True, err=True)


def enqueued(handle: JobHandle, *, is_debounced: bool = False) -> tuple[object, str]:
    """What became of an enqueue, for --json and as a sentence."""
    sentence = f"Enqueued job {handle.id}."
    if handle.duplicate:
        ending = ", and now has these arguments" if is_debounced else " already"
        sentence = f"Job {handle.id} has this unique key{ending}."
    return {"id": handle.id, "duplicate": handle.duplicate}, sentence
