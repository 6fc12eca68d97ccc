"""Redis and RabbitMQ servers on loopback, each with a random password, for one trial."""

import os
import secrets
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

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
def rabbitmq(path: str | None = None) -> Iterator[URL]:
    with RabbitMQServer(path) as server:
        yield server.url


class RabbitMQServer(ExitStack):
    """Runs for the length of its block, with its programs taken from `path` or else PATH."""

    def __init__(self, path: str | None = None, settings: str = "") -> None:
        super().__init__()
        self._settings = settings
        self._path = path or os.environ["PATH"]
        self._port, self._node_port, self._mapper_port = _free_ports(3)
        self.url = URL.create("amqp", "perf", secrets.token_hex(16), LOOPBACK, self._port)
        self._node = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            (self._folder / "rabbitmq.conf").write_text(
                f"listeners.tcp.default = {LOOPBACK}:{self._port}\n"
                f"default_user = perf\ndefault_pass = {self.url.password}\n{self._settings}"
            )
            # Left to itself, Erlang starts a port mapper on every interface, which stays behind.
            command = ["epmd", "-address", LOOPBACK, "-port", str(self._mapper_port)]
            mapper = self.enter_context(running(command, PATH=self._path))
            mapper.wait_until(partial(_is_listening, self._mapper_port))
            self.callback(self.kill)
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def start(self) -> None:
        """After `kill()`, start again on the same port and data."""
        server = self._node.enter_context(running(["rabbitmq-server"], **self._environment()))
        server.wait_until(partial(_is_listening, self._port))

    def control(self, *arguments: str) -> str:
        """Run rabbitmqctl, and return what it prints."""
        command = ["rabbitmqctl", "--silent", *arguments]
        return subprocess.check_output(command, env=os.environ | self._environment(), text=True)

    def _environment(self) -> dict[str, str]:
        folder = self._folder
        erlang_flags = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        return {
            "PATH": self._path,
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._mapper_port),
            "RABBITMQ_NODENAME": "perf@localhost",
            "RABBITMQ_DIST_PORT": str(self._node_port),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": erlang_flags,
            "RABBITMQ_CTL_ERL_ARGS": erlang_flags,
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
        }

    def kill(self) -> None:
        """SIGKILL, with no chance to write anything down."""
        self._node.close()


def rabbitmq_path() -> str:
    """A PATH with conda-forge's RabbitMQ on it, which is installed on first use."""
    # Here, as a peer's own environment imports this module without py-rattler.
    from perf.catalogue import RABBITMQ
    from perf.environments import prepare

    return prepare(replace(RABBITMQ, packages=())).path


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0
