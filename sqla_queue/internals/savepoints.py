"""Private names of SQLAlchemy's savepoints."""

from typing import Any

from sqlalchemy import Connection


def make_innermost(connection: Connection, name: str) -> None:
    """Let a savepoint end before later ones. SQLAlchemy expects them to end in reverse order."""
    innermost: Any = connection.get_nested_transaction()
    later = innermost
    while later is not None and (earlier := later._previous_nested) is not None:
        if earlier._savepoint == name:
            later._previous_nested, earlier._previous_nested = earlier._previous_nested, innermost
            connection._nested_transaction = earlier
            return
        later = earlier
