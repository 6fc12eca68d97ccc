"""A deadline on the waits of one socket, which works whatever driver does the waiting."""

import math
import socket
import threading
from contextlib import suppress

_TICK = 0.25


class Deadline:
    """Shuts the socket down once `left` runs out, which makes the driver's wait fail.

    It counts its own ticks instead of reading the clock. Time in which the process was stopped, or
    a handler held the GIL, says nothing about the connection.
    """

    def __init__(self, own_socket: socket.socket, seconds: float) -> None:
        self.left = seconds
        self.has_passed = False
        self._socket = own_socket
        self._closed = threading.Event()
        threading.Thread(target=self._count, name="sqla_queue deadline", daemon=True).start()

    def lift(self) -> None:
        self.left = math.inf

    def cut(self) -> None:
        cut(self._socket)

    def close(self) -> None:
        self._closed.set()
        self._socket.close()

    def _count(self) -> None:
        while not self._closed.wait(_TICK):
            self.left -= _TICK
            if self.left < 0:
                self.has_passed = True
                self.cut()
                return


def cut(handle: socket.socket) -> None:
    # The socket may be closed already.
    with suppress(OSError):
        handle.shutdown(socket.SHUT_RDWR)
