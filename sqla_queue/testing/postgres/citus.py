"""A Citus cluster of one's own, on loopback, for this project's tests and benchmarks."""

import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from sqlalchemy import URL

from sqla_queue.testing.postgres.environment import PostgresUnavailable
from sqla_queue.testing.postgres.scratch import connect
from sqla_queue.testing.postgres.server import PostgresServer

PROGRAMS_VARIABLE = "CITUS"
HOST = "127.0.0.1"

_SETTINGS = {
    "listen_addresses": HOST,
    "shared_preload_libraries": "citus",
    "wal_level": "logical",  # for moving shards
    "max_prepared_transactions": "200",
    "citus.enable_statistics_collection": "off",
    "citus.local_hostname": HOST,
    "citus.node_conninfo": "sslmode=disable",
}
_QUICK_HASH = "SELECT set_config(name, '1', false) FROM pg_settings WHERE name = 'scram_iterations'"
_NEEDED = (
    f"Set {PROGRAMS_VARIABLE} to a folder of PostgreSQL programs that have the Citus extension, "
    f"as in `make test-citus {PROGRAMS_VARIABLE}=/usr/lib/postgresql/17/bin`."
)


@dataclass(frozen=True)
class Cluster:
    coordinator: PostgresServer
    nodes: list[PostgresServer]

    @property
    def url(self) -> URL:
        return self.coordinator.url

    @property
    def servers(self) -> list[PostgresServer]:
        return [self.coordinator, *self.nodes]

    def query(self, statement: str) -> list[Any]:
        with connect(self.url) as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def node_of(self, schema: str) -> PostgresServer:
        [(port,)] = self.query(
            "SELECT DISTINCT nodeport FROM pg_dist_shard_placement JOIN pg_dist_shard USING "
            "(shardid) JOIN pg_class ON oid = logicalrelid "
            f"WHERE relnamespace = '{schema}'::regnamespace"
        )
        return next(each for each in self.nodes if each.port == port)

    def move(self, schema: str, mode: str = "auto") -> None:
        """Move a distributed schema to another node, while it is in use."""
        source = self.node_of(schema)
        target = next(each for each in self.nodes if each is not source)
        with connect(self.url) as connection:
            # The move locks the tables one by one. In a deadlock, the other side is to give way.
            connection.execute("SET deadlock_timeout = '1min'")
            connection.execute("CALL citus_cleanup_orphaned_resources()")
            connection.execute(
                "SELECT citus_schema_move(%s::regnamespace, %s, %s, %s::citus.shard_transfer_mode)",
                (schema, HOST, target.port, mode),
            )


class _Member(PostgresServer):
    def __init__(self, password: str, settings: Mapping[str, str]) -> None:
        super().__init__(settings={**_SETTINGS, **settings, "port": str(_free_port())})
        # A server has its password in its environment, and logs in to the others with that.
        self._password = password
        self._wanted_version = None


def programs() -> Path:
    """The folder of programs that the environment names."""
    if not (named := os.environ.get(PROGRAMS_VARIABLE, "").strip()):
        raise PostgresUnavailable(_NEEDED)
    given = Path(named).expanduser().resolve()
    for folder in (given, given / "bin"):
        if (folder / "postgres").is_file() and (folder / "initdb").is_file():
            return folder
    raise PostgresUnavailable(f"{named} has no postgres and initdb. {_NEEDED}")


@contextmanager
def programs_on_path() -> Iterator[Path]:
    """A server that starts within the block is one of those programs."""
    folder = programs()
    with patch.dict(os.environ, PATH=os.pathsep.join([str(folder), *os.get_exec_path()])):
        yield folder


@contextmanager
def citus_cluster(settings: Mapping[str, str] | None = None) -> Iterator[Cluster]:
    """A coordinator and two nodes, which leave no process or file behind."""
    password = secrets.token_hex(16)
    with ExitStack() as stack:
        with programs_on_path() as folder:
            servers = [_start(stack, _Member(password, settings or {}), folder) for _ in range(3)]
        cluster = Cluster(servers[0], servers[1:])
        cluster.query(f"SELECT citus_set_coordinator_host('{HOST}', {cluster.coordinator.port})")
        for node in cluster.nodes:
            cluster.query(f"SELECT citus_add_node('{HOST}', {node.port})")
        yield cluster


def _start(stack: ExitStack, server: _Member, folder: Path) -> PostgresServer:
    try:
        stack.enter_context(server)
    except PostgresUnavailable as error:
        raise PostgresUnavailable(f"{folder} cannot run Citus. {_NEEDED}\n{error}") from None
    with connect(server.url) as connection:
        # The servers log in to each other all the time, and a random password needs no slow hash.
        connection.execute(_QUICK_HASH)
        connection.execute(f"ALTER ROLE CURRENT_USER PASSWORD '{server.url.password}'".encode())
        connection.execute("CREATE EXTENSION citus")
    return server


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
