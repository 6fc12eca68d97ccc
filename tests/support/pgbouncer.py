"""A server with the real PgBouncer in front of it."""

import os
import shutil
from contextlib import contextmanager

import pytest

from sqla_queue.testing.postgres import PostgresServer
from tests.support.waiting import wait_until

PGBOUNCER = shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
PORT = 6432  # only names the socket file
SETTINGS = """
[databases]
* = host={folder} port={url.query[port]} user={url.username} password={url.password}
[pgbouncer]
unix_socket_dir = {folder}
listen_port = {port}
auth_type = any
pool_mode = {mode}
default_pool_size = {backends}
server_round_robin = {round_robin:d}
"""

needs_pgbouncer = pytest.mark.skipif(not PGBOUNCER, reason="pgbouncer is not installed")


@contextmanager
def pooled_server(backends):
    with PostgresServer(settings={"fsync": "off"}) as server:
        start_pooler(server, server.url, PORT, backends)
        yield server


def start_pooler(server, url, port, backends, mode="transaction", *, round_robin=True):
    """It logs in as `url` does, and stops with the server."""
    folder = server.socket_directory
    file = folder / f"pgbouncer-{port}.ini"
    options = {"port": port, "backends": backends, "mode": mode, "round_robin": round_robin}
    file.write_text(SETTINGS.format(folder=folder, url=url, **options))
    file.chmod(0o644)
    server.spawn(PGBOUNCER, file.name)
    wait_until((folder / f".s.PGSQL.{port}").exists)


def through_pooler(url, port=PORT):
    return url.update_query_dict({"port": str(port)})
