"""Exceptions as the text that a job keeps of them.

An exception of the application's may raise from `__str__`, `__bool__` or any attribute. Nothing
here lets that out.
"""

import traceback
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from sqla_queue.codec import tracebacks
from sqla_queue.codec.jsonb import storable_text
from sqla_queue.errors import Abort, Retry, Snooze

MAX_MESSAGE_LENGTH = 2_000
MAX_TRACEBACK_LENGTH = 16_000
_MOST_NOTED = 10
_NOTED = "_sqla_queue_noted"


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException | str) -> Self:
        if isinstance(error, str):
            return cls(storable_text(error, MAX_MESSAGE_LENGTH))
        message = f"{type(error).__name__}: {text_of(error)}".removesuffix(": ")
        return cls(
            storable_text(message, MAX_MESSAGE_LENGTH),
            storable_text(_traceback_of(error, message), MAX_TRACEBACK_LENGTH),
        )


def text_of(error: object) -> str:
    """`str(error)`, or a placeholder if that raises."""
    try:
        return str.__str__(str(error))  # a plain str, even if __str__ returns a subclass
    except BaseException:
        return "<exception str() failed>"


def unwrapped(
    error: BaseException, is_fatal: Callable[[BaseException], bool] = lambda _: False
) -> BaseException:
    """The error that an exception group stands for, such as one from an `asyncio.TaskGroup`.

    Of several, that is an `Abort`, or else the first that `is_fatal`, the longest `Retry`, the
    first failure or the longest `Snooze`. The rest of the group becomes notes in its traceback.
    """
    pending, members, notes = [error], [], []
    while pending:
        if isinstance(each := pending.pop(), BaseExceptionGroup):
            pending += reversed(each.exceptions)
            if "TaskGroup" not in each.message:  # which says nothing of the cause
                notes.append(f"Raised in a group: {each.message}")
        else:
            members.append(each)
    chosen = min(members, key=lambda each: _precedence(each, is_fatal(each)))
    others = [each for each in members if each is not chosen]
    notes += [f"Raised beside it: {Failure.of(each).traceback}" for each in others[:_MOST_NOTED]]
    with suppress(BaseException):
        # A handler may raise the same object on every attempt, so the notes must not pile up.
        for note in () if vars(chosen).get(_NOTED) else notes:
            chosen.add_note(note)
            vars(chosen)[_NOTED] = True
    return chosen


def _precedence(error: BaseException, is_fatal: bool) -> tuple[int, float]:
    if isinstance(error, Abort):
        return 0, 0.0
    if is_fatal:
        return 1, 0.0
    if isinstance(error, Retry):
        return 2, 1.0 if error.delay is None else -error.delay.total_seconds()
    if isinstance(error, Snooze):
        return 4, -error.delay.total_seconds()
    return (5 if isinstance(error, CancelledError) else 3), 0.0


def _traceback_of(error: BaseException, message: str) -> str:
    with suppress(BaseException):
        return tracebacks.formatted(error)
    with suppress(BaseException):
        return "".join([*traceback.format_tb(error.__traceback__), message])
    return message
