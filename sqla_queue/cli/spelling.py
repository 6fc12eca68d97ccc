"""Hints for names that look mistyped."""

from collections.abc import Collection
from difflib import get_close_matches

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.output import say
from sqla_queue.monitoring.named_queues import declared_queues


def closest(typed: str, known: Collection[str]) -> str | None:
    """The known name that `typed` may be a typo of, or `None` if `typed` is known itself."""
    if typed in known:
        return None
    by_folded = {name.casefold(): name for name in sorted(known)}
    close = get_close_matches(typed.casefold(), by_folded, n=1)
    return by_folded[close[0]] if close else None


def typo_warning(kind: str, typed: str | None, declared: Collection[str]) -> str | None:
    """A warning if `typed` is close to a declared name.

    It is no error, because jobs can have a task or a queue that the code doesn't declare.
    """
    if typed and (meant := closest(typed, declared)):
        return f"The application declares no {kind} {typed!r}. Did you mean {meant}?"
    return None


def warn_of_typos(queue: BaseQueue, task: str | None, named_queue: str | None) -> None:
    warnings = (
        typo_warning("task", task, queue._definition.handlers),
        typo_warning("queue", named_queue, declared_queues(queue)),
    )
    for message in filter(None, warnings):
        say(f"Warning: {message}", stderr=True)


def spelled_like(known: Collection[str], typed: str) -> str:
    """The one known name that differs from `typed` only in letter case, or else `typed`."""
    alike = [name for name in known if name.casefold() == typed.strip().casefold()]
    return alike[0] if len(alike) == 1 else typed
