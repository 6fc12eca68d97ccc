"""Questions about the server itself, which a managed one may refuse to answer.

Aurora's WAL functions raise, for one, and some hosts revoke views such as `pg_stat_activity`. The
work that asked must go on without that one answer.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, TextClause
from sqlalchemy.exc import DBAPIError

from sqla_queue.db.savepoints import savepoint
from sqla_queue.db.sqlstate import is_temporary, sqlstate

# Each refusal is a line in the server's log, so a connection waits this long before it asks again.
_ASK_AGAIN_AFTER = 600.0
_REFUSED = "sqla_queue.refused_readings"


def read(
    connection: Connection, question: TextClause, parameters: Mapping[str, Any] | None = None
) -> Sequence[Any] | None:
    """Return the rows, or `None` if the server refuses. The transaction stays usable."""
    ask_again_at: dict[TextClause, float] = connection.info.setdefault(_REFUSED, {})
    if time.monotonic() < ask_again_at.get(question, 0):
        return None
    try:
        with savepoint(connection):
            return connection.execute(question, parameters).all()
    except DBAPIError as error:
        if is_temporary(error) or error.connection_invalidated or not sqlstate(error):
            raise
    ask_again_at[question] = time.monotonic() + _ASK_AGAIN_AFTER
    return None


def scalar(
    connection: Connection, question: TextClause, parameters: Mapping[str, Any] | None = None
) -> Any:
    rows = read(connection, question, parameters)
    return rows[0][0] if rows else None
