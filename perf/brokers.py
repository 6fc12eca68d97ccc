"""Redis and RabbitMQ servers on loopback, each with a random password, for one trial."""

import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from sqlalchemy import URL

from perf.process import running

LOOPBACK = "127.0.0.1"


@contextmanager
def redis() -> Iterator[URL]:
    """Redis at its fastest, which writes nothing to disk."""
    (port,), password = _free_ports(1), secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "redis.conf")
        settings.write_text(
            f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\ndir "{folder}"\nsave ""\n'
        )
        with running(["redis-server", settings]) as server:
            server.wait_until(partial(_is_listening, port))
            yield URL.create("redis", "default", password, LOOPBACK, port, "0")


@contextmanager
def rabbitmq() -> Iterator[URL]:
    (port, node_port, mapper_port), password = _free_ports(3), secrets.token_hex(16)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.default = {LOOPBACK}:{port}\n"
            f"default_user = perf\ndefault_pass = {password}\n"
        )
        # Left to itself, Erlang starts a port mapper on every interface that outlives the server.
        mapper = stack.enter_context(
            running(["epmd", "-address", LOOPBACK, "-port", str(mapper_port)])
        )
        mapper.wait_until(partial(_is_listening, mapper_port))
        erlang_flags = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        server = stack.enter_context(
            running(
                ["rabbitmq-server"],
                HOME=str(folder),
                ERL_EPMD_ADDRESS=LOOPBACK,
                ERL_EPMD_PORT=str(mapper_port),
                RABBITMQ_NODENAME="perf@localhost",
                RABBITMQ_DIST_PORT=str(node_port),
                RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=erlang_flags,
                RABBITMQ_CONFIG_FILE=str(folder / "rabbitmq.conf"),
                RABBITMQ_ENABLED_PLUGINS_FILE=str(folder / "plugins"),
                RABBITMQ_MNESIA_BASE=str(folder / "data"),
                RABBITMQ_LOG_BASE=str(folder / "log"),
            )
        )
        server.wait_until(partial(_is_listening, port))
        yield URL.create("amqp", "perf", password, LOOPBACK, port)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0
