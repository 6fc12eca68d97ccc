"""What kind of error the server reported, whatever the driver."""

from sqlalchemy.exc import DBAPIError

SERIALIZATION_FAILURE = "40001"
DEADLOCK_DETECTED = "40P01"
LOCK_NOT_AVAILABLE = "55P03"
READ_ONLY_TRANSACTION = "25006"
QUERY_CANCELED = "57014"
NO_SUCH_STATEMENT = "26000"
PLAN_IS_OUTDATED = "0A000"
""""Feature not supported", also sent when a prepared statement's result has changed its type."""


def sqlstate(error: BaseException) -> str | None:
    original = error.orig if isinstance(error, DBAPIError) else error
    try:
        return getattr(original, "sqlstate", None) or getattr(original, "pgcode", None)
    except Exception:  # from the `__getattr__` of an application's error
        return None


def is_conflict(error: BaseException) -> bool:
    """Did the transaction lose to a concurrent one, so that it may succeed if repeated?"""
    return sqlstate(error) in (SERIALIZATION_FAILURE, DEADLOCK_DETECTED)


def is_about_locks(error: BaseException) -> bool:
    return is_conflict(error) or sqlstate(error) == LOCK_NOT_AVAILABLE


def is_about_availability(error: BaseException) -> bool:
    """Is the server away, full, slow or read-only, or has it ended the session?"""
    return (sqlstate(error) or "").startswith(("08", "53", "57", "25P03", READ_ONLY_TRANSACTION))


def is_about_data(error: BaseException) -> bool:
    """Was it a value, a constraint or a trigger, so that the same rows would fail again?"""
    return (sqlstate(error) or "").startswith(("22", "23", "27", "54", "P0"))
