"""What the library raises, and what handlers raise to steer their job."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Never

from sqla_queue.durations import Duration, to_seconds


class QueueError(Exception):
    """Base class of the library's errors."""


class DefinitionError(QueueError, TypeError):
    """A model, queue or task is declared in a way that cannot work."""


class ArgumentError(QueueError, TypeError, ValueError):
    """A job's arguments or options were refused. The transaction is still usable."""


class TransactionError(QueueError):
    """The session's transaction is in no state for what was asked of it."""


class SchemaError(QueueError):
    """The database's tables are not the ones that the models describe."""


class JobNotFound(QueueError, LookupError):
    """No job has this id, live or in history."""


class JobFailed(QueueError):
    """The job whose result was awaited ended dead or cancelled."""


class LeaseLost(QueueError):
    """The claim on these rows is gone. Roll back: somebody else may be working on them."""

    def __init__(self, message: str, rows: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)


class Snooze(Exception):
    """Raise from a handler to run the job again after `delay`, at no cost in attempts."""

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.delay = timedelta(seconds=to_seconds(delay, "Snooze's delay"))


# What to write for the arguments of Celery's `retry()`.
_CELERY_RETRY_SPELLINGS = {
    "countdown": "delay=",
    "eta": "delay=eta - datetime.now(UTC)",
    "exc": "raise Retry(...) from error",
    "max_retries": "the task's max_attempts=, which counts the first attempt too",
}


class Retry(Exception):
    """Raise from a handler to fail this attempt, and have the next one after `delay`.

    Without a delay, the task's backoff applies. The last attempt leaves the job dead.
    """

    def __init__(
        self, delay: Duration | None = None, reason: str | None = None, **unknown: Never
    ) -> None:
        super().__init__(delay, reason)
        if unknown:
            names = ", ".join(map(repr, unknown))
            fixes = filter(None, map(_CELERY_RETRY_SPELLINGS.get, unknown))
            advice = "".join(f"Use {fix}. " for fix in fixes)
            raise ArgumentError(
                f"Unknown Retry option {names}. {advice}The options are delay, reason"
            )
        if isinstance(delay, str | BaseException):
            raise TypeError(
                f"Retry takes a delay first, not {delay!r:.80}: write Retry(reason=...) from error"
            )
        seconds = None if delay is None else to_seconds(delay, "Retry's delay")
        self.delay = None if seconds is None else timedelta(seconds=seconds)
        self.reason = reason

    def __str__(self) -> str:
        if self.reason is None and self.__cause__ is not None:
            return f"{type(self.__cause__).__name__}: {self.__cause__}".removesuffix(": ")
        return "" if self.reason is None else str(self.reason)


class Abort(Exception):
    """Raise from a handler to make the job dead now, whatever attempts it has left."""
