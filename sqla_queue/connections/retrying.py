"""Retrying while the database is unreachable, and logging its errors without credentials."""

import re
import time
from collections.abc import Callable

from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from sqla_queue.db.sqlstate import (
    is_about_locks,
    is_temporary,
    reason_of,
    sqlstate,
)
from sqla_queue.errors import QueueError
from sqla_queue.loggers import get_logger
from sqla_queue.passwords import without_credentials

logger = get_logger("sqla_queue.worker")

LONGEST_PAUSE = 1.0
_REMIND_EVERY = 30.0
# libpq gives no SQLSTATE for an error while connecting, so a refused login is known by its text.
_REFUSED_LOGIN = re.compile(
    r'authentication failed|no password supplied|" does not exist|pg_hba\.conf'
    r"|not permitted to log in|permission denied for database"
)


def is_transient(error: BaseException) -> bool:
    """Whether the same call may succeed later, as after an outage or a lock timeout."""
    if sqlstate(error):
        return is_temporary(error)
    if isinstance(error, DBAPIError) and error.connection_invalidated:
        return True
    is_unreachable = isinstance(error, OperationalError | InterfaceError | OSError)
    return is_unreachable and not _REFUSED_LOGIN.search(brief(error))


def brief(error: BaseException) -> str:
    """The first line of an error, with no statement, parameters or credentials."""
    return without_credentials(reason_of(error))


def _is_worth_retrying(error: BaseException) -> bool:
    """A `QueueError` reports a mistake, such as a wrong schema, that no retry can mend."""
    return isinstance(error, Exception) and not isinstance(error, QueueError)


def reconnecting(
    what: str,
    stop: Callable[[], bool],
    *,
    when: Callable[[BaseException], bool] = _is_worth_retrying,
) -> Retrying:
    """A policy that retries with jittered backoff until `stop()` is true, then raises the error.

    A long outage would flood the log, so it warns only every 30 seconds or of a new SQLSTATE. Lock
    timeouts are routine, and are reported only from the fifth attempt.
    """
    warn_at, warned_of = 0.0, None

    def warn(state: RetryCallState) -> None:
        nonlocal warn_at, warned_of
        error = state.outcome and state.outcome.exception()
        is_routine = error and is_about_locks(error) and state.attempt_number < 5
        if not error or is_routine:
            return
        if time.monotonic() >= warn_at or sqlstate(error) not in (None, warned_of):
            warn_at, warned_of = time.monotonic() + _REMIND_EVERY, sqlstate(error)
            is_unexpected = not (is_transient(error) or isinstance(error, DBAPIError))
            message = "The %s failed and will try again: %s"
            logger.warning(message, what, brief(error), exc_info=error if is_unexpected else None)

    return Retrying(
        retry=retry_if_exception(when),
        wait=wait_random_exponential(multiplier=0.05, max=LONGEST_PAUSE),
        stop=lambda _: stop(),
        before_sleep=warn,
        reraise=True,
    )
