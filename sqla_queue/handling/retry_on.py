"""`retry_on=`: which errors get a job another attempt, and which make it dead at once."""

from asyncio import CancelledError
from typing import TYPE_CHECKING

from sqla_queue.codec.arguments import UnknownArgument
from sqla_queue.errors import Abort, DefinitionError, LeaseLost, Retry, Snooze
from sqla_queue.handling.failures import CommitRefused, is_database_trouble

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction

ErrorClass = type[BaseException]
ErrorClasses = ErrorClass | tuple[ErrorClass, ...] | list[ErrorClass]

# With the first two, a handler asks for another attempt. The others say nothing about the job: its
# event loop is closing, its claim is gone, or it was enqueued by newer code than this worker's.
_ALWAYS_RETRIED = (Retry, Snooze, CancelledError, LeaseLost, UnknownArgument)


class RetryOn:
    def __init__(self, given: ErrorClasses | None) -> None:
        self.listed = listed = None if given is None else _checked(given)
        self._retried = (BaseException,) if listed is None else (*listed, *_ALWAYS_RETRIED)

    def excludes(self, error: BaseException) -> bool:
        """Goes by the class alone, since any attribute of an application's error may raise."""
        return ends_any_job(error) or not issubclass(type(error), self._retried)

    def is_fatal(self, error: BaseException, transaction: "JobTransaction | None") -> bool:
        """Like `excludes()`, but a run that the worker or the database cut short is retried."""
        if transaction is not None and error is transaction.fatal_error:
            return True
        if transaction is None or ends_any_job(error) or not self.excludes(error):
            return self.excludes(error)
        return not (error is transaction.verdict or is_database_trouble(error, transaction))


def ends_any_job(error: BaseException) -> bool:
    return issubclass(type(error), Abort | CommitRefused)


def _checked(given: object) -> tuple[ErrorClass, ...]:
    classes = tuple(given) if isinstance(given, tuple | list) else (given,)
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            raise DefinitionError(
                "retry_on= takes exception classes, as in retry_on=(OSError, KeyError), "
                f"not {each!r:.80}. To decide case by case, catch it and raise Retry or Abort"
            )
        if issubclass(each, Abort):
            raise DefinitionError(f"retry_on= cannot hold {each.__name__}, which always ends a job")
        if issubclass(each, BaseExceptionGroup):
            raise DefinitionError(
                "An exception group counts as the errors inside it, so name those in retry_on="
            )
    return classes
