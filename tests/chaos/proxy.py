"""A proxy that breaks connections to a throwaway PostgreSQL in the ways that networks do."""

import asyncio
import re
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

COMMIT = r"^COMMIT"
CLAIM = r"picked AS MATERIALIZED"

_TRICKLE_EVERY, _LINK_BUFFER = 0.01, 1_000_000
_READY_FOR_QUERY = b"Z\x00\x00\x00\x05"
# The server reports the name at the start, and whenever it changes.
_APPLICATION_NAME = re.compile(rb"(?s)S\0\0\0.application_name\0([^\0]*)")


class Proxy:
    """Listens at `self.url` for as long as its `with` block lasts. Any thread may call it."""

    def __init__(self, server_url, host="127.0.0.1"):
        self._server_url = server_url
        self._host = host
        self._pairs = set()
        self._traps = []
        self._is_refusing = False
        self._is_stalling = False
        self._rate = None

    def __enter__(self):
        # Not uvloop, which an older uvicorn makes the default: it reads from a client too early.
        self._loop = asyncio.SelectorEventLoop()
        listen = self._loop.create_server(lambda: _Pair(self).client, self._host, 0)
        self._listener = self._loop.run_until_complete(listen)
        address = self._server_url.difference_update_query(["host", "port"])
        self.url = address.set(host=self._host, port=self._listener.sockets[0].getsockname()[1])
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._call(self._listener.close)
        self.refuse()
        self._call(lambda: self._loop.call_later(0.01, self._loop.stop))
        self._thread.join()
        self._loop.close()

    @property
    def connections(self):
        return len(self._pairs)

    def cut(self):
        """Close every connection, at both ends. Returns how many there were."""
        return self._each(_Pair.close)

    def refuse(self):
        """Cut, and close new connections as they come, until `restore()`."""
        self._is_refusing = True
        return self.cut()

    def stall(self, *, new_too=False):
        """Leave every connection half-open for good: neither end hears data or a close again.

        With `new_too`, the same befalls those that are made until `restore()`.
        """
        self._is_stalling = new_too
        return self._each(_Pair.stall)

    def restore(self):
        """Serve new connections again, and forget the replies that were still to be lost."""
        self._is_refusing = self._is_stalling = False
        self._call(self._traps.clear)

    def throttle(self, bytes_per_second):
        """Let each connection's replies through at this rate, as a slow link does."""
        self._rate = bytes_per_second

    def redirect(self, server_url):
        """Send new connections to another server, as a failover does."""
        self._server_url = server_url

    def lose_reply(self, pattern=COMMIT, *, after=None, client="", stall=False):
        """Let the next statement that matches run, and cut its connection instead of replying.

        With `after`, the statement before it on that connection must match that. With `client`,
        the connection's `application_name` must contain that. With `stall`, the connection is
        left half-open. The future gets the statement once the server has run it.
        """
        trap = _Trap(pattern, after, client, stall)
        self._call(lambda: self._traps.append(trap))
        return trap.sprung

    def _each(self, action):
        return self._call(lambda: len([action(pair) for pair in list(self._pairs)]))

    def _call(self, function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _connect(self, end):
        url = self._server_url
        host, port = url.query.get("host", url.host), url.query.get("port", url.port or 5432)
        if host.startswith("/"):
            return self._loop.create_unix_connection(lambda: end, f"{host}/.s.PGSQL.{port}")
        return self._loop.create_connection(lambda: end, host, int(port))


@dataclass
class _Trap:
    pattern: str
    after: str | None
    client: str
    stalls: bool
    sprung: Future = field(default_factory=Future)

    def catches(self, statement, previous, client):
        if self.client not in client:
            return False
        return re.search(self.pattern, statement) and re.search(self.after or "", previous)


class _End(asyncio.Protocol):
    def __init__(self, pair, data_received, made=lambda: None):
        self.transport = None
        self.data_received = data_received
        self._pair = pair
        self._made = made

    def connection_made(self, transport):
        self.transport = transport
        self._made()

    def connection_lost(self, error):
        if not self._pair.is_stalled:
            self._pair.close()


class _Pair:
    """A client's connection, and the one to the server that is made for it."""

    def __init__(self, proxy):
        self._proxy = proxy
        self.client = _End(self, self._from_client, self._accepted)
        self.server = _End(self, self._from_server)
        self.is_stalled = proxy._is_stalling
        self._statements = _Statements()
        self._previous = self._application_name = ""
        self._trap = None
        self._swallowed = b""
        self._in_transit = bytearray()

    def stall(self):
        self.is_stalled = True

    def close(self):
        self._proxy._pairs.discard(self)
        for end in (self.client, self.server):
            if end.transport:
                end.transport.close()

    def _accepted(self):
        self._proxy._pairs.add(self)
        if self._proxy._is_refusing:
            self.close()
        elif not self.is_stalled:
            self._connecting = asyncio.create_task(self._connect())
            self.client.transport.pause_reading()

    async def _connect(self):
        try:
            await self._proxy._connect(self.server)
        except OSError:
            self.close()
        if self.client.transport.is_closing():
            self.close()
        self.client.transport.resume_reading()

    def _from_client(self, data):
        if self.is_stalled:
            return
        if self.server.transport is None:
            self.close()
            return
        traps, client = self._proxy._traps, self._application_name
        for statement in self._statements.feed(data):
            for trap in traps:
                if self._trap is None and trap.catches(statement, self._previous, client):
                    self._trap, self._caught = trap, statement
                    traps.remove(trap)
            self._previous = statement
        self.server.transport.write(data)

    def _from_server(self, data):
        if self.is_stalled:
            return
        for name in _APPLICATION_NAME.findall(data):
            self._application_name = name.decode()
        if self._trap is None:
            self._to_client(data)
            return
        self._swallowed += data
        if self._swallowed[-6:-1] == _READY_FOR_QUERY:
            self.stall() if self._trap.stalls else self.close()
            self._trap.sprung.set_result(self._caught)

    def _to_client(self, data):
        if not self._proxy._rate:
            self.client.transport.write(data)
            return
        is_idle = not self._in_transit
        self._in_transit += data
        if is_idle:
            self._trickle()

    def _trickle(self):
        if self.is_stalled or self.client.transport.is_closing():
            return
        size = int(self._proxy._rate * _TRICKLE_EVERY)
        self.client.transport.write(bytes(self._in_transit[:size]))
        del self._in_transit[:size]
        if len(self._in_transit) > _LINK_BUFFER:
            self.server.transport.pause_reading()
        else:
            self.server.transport.resume_reading()
        if self._in_transit:
            self._proxy._loop.call_later(_TRICKLE_EVERY, self._trickle)


class _Statements:
    """Reads from a client's messages the statements that it runs, prepared ones included."""

    def __init__(self):
        self._unread = b""
        self._prepared = {}

    def feed(self, data):
        data, start, statements = self._unread + data, 0, []
        while len(data) - start >= 5:
            kind = data[start : start + 1]
            length_at = start if kind == b"\0" else start + 1  # opening messages have no kind
            end = length_at + int.from_bytes(data[length_at : length_at + 4])
            if end > len(data):
                break
            if kind in b"QPB":
                first, second, *_ = data[start + 5 : end].split(b"\0", 2)
                if kind == b"P":
                    self._prepared[first] = second.decode(errors="replace")
                elif kind == b"B":
                    statements.append(self._prepared.get(second, ""))
                else:
                    statements.append(first.decode(errors="replace"))
            start = end
        self._unread = data[start:]
        return statements
