"""Finding out whether LISTEN works through a proxy, by trying it.

It works if the proxy keeps a backend for this client, as PgBouncer does in session mode and RDS
Proxy does after a LISTEN. It doesn't if the backend goes back to a pool after each transaction.

The test's NOTIFY has to come from a second connection. A client would hear its own even through a
transaction pooler, whenever it happened to get the same backend again.
"""

import secrets
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

from sqlalchemy import text

from sqla_queue.connections.service_connection import ServiceConnection

_LOOKS = 60
_LOOK_FOR = 0.05
_IS_LISTENING = text("SELECT :channel IN (SELECT pg_listening_channels())")


class Listening(Protocol):
    def listen(self, channel: str) -> None: ...
    def unlisten(self, channel: str) -> None: ...


def can_hear(
    listening: Listening, has_heard: Callable[[float], bool], other: ServiceConnection
) -> bool:
    """`has_heard` waits for so many seconds, and must send nothing meanwhile."""
    channel = f"sqla_queue_test_{secrets.token_hex(8)}"
    with closing(other):
        other.ping()
        listening.listen(channel)
        for look in range(_LOOKS):
            with other.transaction() as connection:
                # To be given the listener's backend proves that it is shared. It is also the only
                # chance to take the LISTEN back.
                if connection.scalar(_IS_LISTENING, {"channel": channel}):
                    connection.exec_driver_sql(f"UNLISTEN {channel}")
                    return False
                if look == 0:
                    connection.exec_driver_sql(f"NOTIFY {channel}")
            if has_heard(_LOOK_FOR):
                listening.unlisten(channel)
                return True
    return False
