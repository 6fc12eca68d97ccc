"""What the library raises, and what handlers raise to steer their job."""

from collections.abc import Sequence
from datetime import timedelta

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


class Abort(Exception):
    """Raise from a handler to make the job dead now, whatever attempts it has left."""
