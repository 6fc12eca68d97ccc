"""Exceptions as the text that a job keeps of them."""

import traceback
from dataclasses import dataclass
from typing import Self

from sqla_queue.codec.jsonb import storable_text

MAX_MESSAGE_LENGTH = 2_000
MAX_TRACEBACK_LENGTH = 16_000


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException | str) -> Self:
        if isinstance(error, str):
            return cls(storable_text(error, MAX_MESSAGE_LENGTH))
        # The traceback module copes with exceptions whose own __str__ raises.
        described = traceback.TracebackException.from_exception(error, compact=True)
        message = f"{type(error).__name__}: {described}".removesuffix(": ")
        return cls(
            storable_text(message, MAX_MESSAGE_LENGTH),
            storable_text("".join(described.format()), MAX_TRACEBACK_LENGTH),
        )
