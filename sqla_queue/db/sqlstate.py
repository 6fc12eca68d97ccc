"""What kind of error the server reported, whatever the driver."""

import re
from typing import Any

from sqlalchemy.exc import DBAPIError

from sqla_queue.codec.failures import text_of

SERIALIZATION_FAILURE = "40001"
DEADLOCK_DETECTED = "40P01"
LOCK_NOT_AVAILABLE = "55P03"
READ_ONLY_TRANSACTION = "25006"
QUERY_CANCELED = "57014"
NO_SUCH_STATEMENT = "26000"
NOT_SUPPORTED = PLAN_IS_OUTDATED = "0A000"
"""Also sent when a prepared statement's result has changed its type."""
INTERNAL_ERROR = "XX000"

# RAISE in PL/pgSQL, and the check of a row against a policy or a view.
_REFUSING_ROUTINES = ("exec_stmt_raise", "ExecWithCheckOptions")
# Citus raises a node's error again from a routine of its own, and adds a line to its context.
_FROM_NODE, _COPYING_TO_NODE = "ReportResultError", "ReportCopyError"
_NODE_LINE = re.compile(r"\s*while executing command on \S+\s*")
# A node that is lost in a COPY or a commit gives an internal or an I/O error, known by its text.
_VAGUE = (INTERNAL_ERROR, "58030")
_LOST_NODE = re.compile("connection marked as essential|closed the connection|failed to COPY to")
_NO_CONNECTION = re.compile(
    "Connection refused|No route to host|could not translate host name"
    "|could not establish any connections|the database system is"
)
_INSUFFICIENT_PRIVILEGE, _CONNECTION_FAILURE = "42501", "08006"


def _original(error: BaseException) -> Any:
    return error.orig if isinstance(error, DBAPIError) else error


def reason_of(error: BaseException) -> str:
    """The first line of the driver's message. Later ones may quote a row, and so a payload."""
    original = _original(error)
    return text_of(original).strip().partition("\n")[0] or type(original).__name__


def sqlstate(error: BaseException) -> str | None:
    original = _original(error)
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


def is_temporary(error: BaseException) -> bool:
    """Has the server reported a state that passes by itself, such as an outage or a lock?"""
    return is_about_availability(error) or is_about_locks(error)


def is_node_away(error: BaseException) -> bool:
    """Has Citus's coordinator answered that it cannot reach a node, or that one is stopping?"""
    if not isinstance(error, DBAPIError) or error.connection_invalidated:
        return False
    code = sqlstate(error) or ""
    if code in _VAGUE:
        return bool(_LOST_NODE.search(str(error.orig)))
    return code == _CONNECTION_FAILURE or (code[:3], _origin(error)[0]) == ("57P", _FROM_NODE)


def is_node_down(error: BaseException) -> bool:
    """Could the coordinator not even connect, so that the statement cannot have been the cause?"""
    return is_node_away(error) and bool(_NO_CONNECTION.search(reason_of(error)))


def is_rule(error: BaseException) -> bool:
    """Did a constraint, a policy or a trigger reject a row, or is a value unfit?

    The SQLSTATE alone cannot tell. A trigger may raise any, and 42501 stands for a row that a
    policy rejects as well as for a missing privilege. So the error's origin counts too.
    """
    code = sqlstate(error)
    return bool(code) and (
        str(code).startswith(("22", "23", "27", "54", "P0"))
        or _origin(error)[0] in _REFUSING_ROUTINES
        # The coordinator has checked the privileges, so a node can only mean a policy.
        or (code, _origin(error)[0]) == (_INSUFFICIENT_PRIVILEGE, _FROM_NODE)
    )


def is_refusal(error: BaseException) -> bool:
    """Was it a rule, or a fault within a trigger, so that other rows may still be written?"""
    # Citus drops the SQLSTATE of a row that a node refuses in a COPY.
    if is_rule(error) or (_origin(error)[0] == _COPYING_TO_NODE and not is_node_away(error)):
        return True
    return bool(sqlstate(error) and not is_temporary(error) and _origin(error)[1])


def is_about_a_row(error: BaseException) -> bool:
    """Was it a refusal, or a wait in vain for a lock that a trigger or an index needed for a row?

    The wait for a table's lock comes before any row is read, and so has no context.
    """
    return is_refusal(error) or (sqlstate(error) == LOCK_NOT_AVAILABLE and bool(_origin(error)[1]))


def is_about_a_table(error: BaseException) -> bool:
    """Is a table missing, locked, forbidden or out of space, whatever the row?"""
    code = sqlstate(error) or ""
    return code.startswith(("42", "3F", "53", LOCK_NOT_AVAILABLE)) and not is_about_a_row(error)


def _origin(error: BaseException) -> tuple[str | None, str | None]:
    """The server's routine that raised the error, and the function or row that it was at."""
    routine, context = _diagnostics(error)
    return routine, context and _NODE_LINE.sub("", context)


def _diagnostics(error: BaseException) -> tuple[str | None, str | None]:
    original = _original(error)
    if diagnostics := getattr(original, "diag", None):
        return diagnostics.source_function, diagnostics.context
    # SQLAlchemy's adapter for asyncpg raises an error of its own from the driver's.
    if not hasattr(original, "server_source_function"):
        original = original.__cause__
    return getattr(original, "server_source_function", None), getattr(original, "context", None)
