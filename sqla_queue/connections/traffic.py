"""Telling a slow connection from a silent one, while a driver in another thread uses it."""

import selectors
import socket
import sys
import time
from collections.abc import Collection
from contextlib import suppress

# Where Linux's `struct tcp_info` has `tcpi_bytes_acked` and `tcpi_bytes_received`.
_COUNTERS = slice(120, 136)


def moving(handles: Collection[socket.socket], seconds: float) -> set[socket.socket]:
    """Watch the sockets for this long, and return those on which data has moved.

    Where the kernel keeps no count, as for a Unix socket, data is seen only between its arrival
    and the driver's read. That misses some packets, but a long reply has many.
    """
    before = {handle: _counters(handle) for handle in handles}
    ends_at, seen = time.monotonic() + seconds, set()
    with selectors.DefaultSelector() as selector:
        for handle in handles:
            with suppress(OSError, ValueError):  # its owner may have just closed it
                selector.register(handle, selectors.EVENT_READ, handle)
        while selector.get_map() and (left := ends_at - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                seen.add(key.data)
                selector.unregister(key.fd)
    time.sleep(max(0, ends_at - time.monotonic()))
    return seen | {handle for handle in handles if _counters(handle) != before[handle]}


def _counters(handle: socket.socket) -> bytes:
    if sys.platform == "linux":
        with suppress(OSError):
            return handle.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTERS.stop)[_COUNTERS]
    return b""
