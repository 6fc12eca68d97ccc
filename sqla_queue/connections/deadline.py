"""A deadline on the waits of one socket, which works whatever driver does the waiting."""

import math
import socket
import threading
from contextlib import suppress

from sqla_queue.connections.traffic import moving

_TICK = 0.25


class Deadline:
    """Shuts the socket down after so many seconds of silence, which makes the driver's wait fail.

    It counts its own ticks instead of reading the clock. Time in which the process was stopped, or
    a handler held the GIL, says nothing about the connection.
    """

    def __init__(self, own_socket: socket.socket, seconds: float) -> None:
        self.restart(seconds)
        self.has_passed = False
        self._socket = own_socket
        self._closed = threading.Event()
        threading.Thread(target=self._count, name="sqla_queue deadline", daemon=True).start()

    def restart(self, seconds: float) -> None:
        self._silence = 0.0
        self._allowed = seconds

    def lift(self) -> None:
        self.restart(math.inf)

    def cut(self) -> None:
        cut(self._socket)

    def close(self) -> None:
        self._closed.set()
        self._socket.close()

    def _count(self) -> None:
        while not self._closed.is_set():
            # Nearly every wait is over within a tick, and needs no watching.
            if not self._silence:
                self._closed.wait(_TICK)
            elif moving([self._socket], _TICK):
                self._silence = 0.0
            self._silence += _TICK if self._allowed < math.inf else 0.0
            if self._silence > self._allowed:
                self.has_passed = True
                self.cut()
                return


def cut(handle: socket.socket) -> None:
    # The socket may be closed already.
    with suppress(OSError):
        handle.shutdown(socket.SHUT_RDWR)
