"""A server with the real PgBouncer in front of it, in transaction mode."""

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
pool_mode = transaction
default_pool_size = {backends}
server_round_robin = 1
"""

needs_pgbouncer = pytest.mark.skipif(not PGBOUNCER, reason="pgbouncer is not installed")


@contextmanager
def pooled_server(backends):
    with PostgresServer(settings={"fsync": "off"}) as server:
        folder = server.socket_directory
        settings = SETTINGS.format(folder=folder, url=server.url, port=PORT, backends=backends)
        (folder / "pgbouncer.ini").write_text(settings)
        (folder / "pgbouncer.ini").chmod(0o644)
        server.spawn(PGBOUNCER, "pgbouncer.ini")
        wait_until((folder / f".s.PGSQL.{PORT}").exists)
        yield server


def through_pooler(url):
    return url.update_query_dict({"port": str(PORT)})
