"""The private names of pika."""

from typing import Any


def abort(connection: Any) -> None:
    """Close the socket now. pika's `close()` keeps it open until the broker answers."""
    if not connection.is_closed:
        connection._terminate_stream(ConnectionAbortedError())
