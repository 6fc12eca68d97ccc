"""Things to put between a worker and PostgreSQL. Each listens in a private folder."""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from sqlalchemy import URL

from perf import database
from perf.process import running, spawn

PORT = 6432  # only names the socket file
SOCKET = f".s.PGSQL.{PORT}"
PGBOUNCER_SETTINGS = """
[databases]
* = host={host} port={port} user={url.username} password='{password}'
[pgbouncer]
unix_socket_dir = {folder}
listen_port = {listen_port}
auth_type = any
pool_mode = transaction
"""


@contextmanager
def pgbouncer(url: URL) -> Iterator[URL]:
    """PgBouncer in transaction mode."""
    host, port = _server_address(url)
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "pgbouncer.ini")
        password = str(url.password or "").replace("'", "''")
        settings.write_text(
            PGBOUNCER_SETTINGS.format(
                host=host, port=port, url=url, password=password, folder=folder, listen_port=PORT
            )
        )
        command = ["pgbouncer", str(settings)]
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(folder, "nobody")
            command.append("--user=nobody")
        with running(command) as child:
            child.wait_until(Path(folder, SOCKET).exists)
            yield _through(url, folder)


@contextmanager
def delayed(url: URL, round_trip: float) -> Iterator[URL]:
    """A link that holds all bytes for half of `round_trip` each way, at any bandwidth."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, SOCKET)
        with spawn(partial(_relay, path, *_server_address(url), round_trip / 2)) as child:
            child.wait_until(path.exists)
            yield _through(url, folder)


@contextmanager
def counting(url: URL) -> Iterator[tuple[URL, Callable[[], int]]]:
    """A link that counts the statements which the server completes, BEGIN and COMMIT included."""
    with tempfile.TemporaryDirectory() as folder:
        path, tally = Path(folder, SOCKET), Path(folder, "tally")
        tally.touch()
        with spawn(partial(_relay, path, *_server_address(url), 0, tally)) as child:
            child.wait_until(path.exists)
            yield _through(url, folder), lambda: tally.stat().st_size


def _server_address(url: URL) -> tuple[str, int]:
    with database.connect(url) as connection:
        return connection.info.host, connection.info.port


def _through(url: URL, folder: str) -> URL:
    address = {"host": folder, "port": str(PORT)}
    return URL.create(url.drivername, url.username, url.password, None, None, url.database, address)


def _relay(path: Path, host: str, port: int, delay: float, tally: Path | None = None) -> None:
    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    while True:
        client, _ = listener.accept()
        if host.startswith("/"):
            server = socket.socket(socket.AF_UNIX)
            server.connect(f"{host}/.s.PGSQL.{port}")
        else:
            server = socket.create_connection((host, port))
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for source, target in ((client, server), (server, client)):
            # Threads, because an event loop's timers round to a whole millisecond.
            in_flight: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
            if tally and source is server:
                Thread(target=_count, args=(source, in_flight, tally)).start()
            else:
                Thread(target=_receive, args=(source, in_flight, delay)).start()
            Thread(target=_deliver, args=(target, in_flight)).start()


def _receive(
    source: socket.socket, in_flight: SimpleQueue[tuple[float, bytes]], delay: float
) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 20):
            in_flight.put((time.monotonic() + delay, data))
    in_flight.put((0, b""))


def _count(server: socket.socket, in_flight: SimpleQueue[tuple[float, bytes]], tally: Path) -> None:
    """Pass the server's messages on, and add a byte to the file for each CommandComplete."""
    with suppress(OSError), server.makefile("rb") as stream, tally.open("ab", buffering=0) as file:
        while head := stream.read(5):
            in_flight.put((0, head + stream.read(int.from_bytes(head[1:]) - 4)))
            if head.startswith(b"C"):
                file.write(b".")
    in_flight.put((0, b""))


def _deliver(target: socket.socket, in_flight: SimpleQueue[tuple[float, bytes]]) -> None:
    with suppress(OSError):
        for due, data in iter(in_flight.get, (0, b"")):
            time.sleep(max(due - time.monotonic(), 0))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
