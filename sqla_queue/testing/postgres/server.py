"""A PostgreSQL server of one's own."""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Self

from sqlalchemy import URL

from sqla_queue.testing.postgres.account import Account
from sqla_queue.testing.postgres.binaries import find_binaries
from sqla_queue.testing.postgres.conda import SHARED_FOLDERS
from sqla_queue.testing.postgres.environment import (
    DRIVER,
    URL_VARIABLE,
    PostgresUnavailable,
    overrides_hidden,
    requested_version,
)
from sqla_queue.testing.postgres.guardian import guarded

SUPERUSER = "postgres"
DEFAULT_PORT = 54329  # only names the socket file, so any number of servers can share it
START_SECONDS = 120

# A socket's whole path must fit in 103 bytes, and commas, colons or spaces read as separators.
_FITS_A_SOCKET = re.compile(r"[\w./-]{1,60}", re.ASCII)


class PostgresServer:
    """A server that runs inside a `with` block and leaves no process or file behind.

    It listens on a Unix socket in a private folder and asks for a random password. `settings` are
    PostgreSQL's configuration parameters; the rest, `fsync` included, keep their defaults.

    Inside the block, environment variables that would override `url`, such as PGHOSTADDR and
    PGSERVICE, are unset. The attributes below exist from the start of the block.
    """

    version: int
    bin_directory: Path
    data_directory: Path
    socket_directory: Path
    """Private, writable by the server's user, and removed with all that is put in it."""

    def __init__(
        self, version: int | None = None, settings: Mapping[str, str] | None = None
    ) -> None:
        self.settings = {name.lower(): str(value) for name, value in (settings or {}).items()}
        self.port = int(self.settings.get("port", DEFAULT_PORT))
        self._wanted_version = requested_version(version)
        self._password = secrets.token_hex(16)
        self._postmaster: subprocess.Popen[str] | None = None
        self._programs: list[subprocess.Popen[str]] = []

    @property
    def url(self) -> URL:
        """The superuser's URL of an empty database. Good for any driver after `.set()`."""
        address = {"host": str(self.socket_directory), "port": str(self.port)}
        return URL.create(DRIVER, SUPERUSER, self._password, database="postgres", query=address)

    def __enter__(self) -> Self:
        if sys.platform == "win32":
            raise PostgresUnavailable(f"On Windows, start a server and set {URL_VARIABLE}.")
        self._account = Account.for_server()
        self.bin_directory, self.version = find_binaries(self._wanted_version, self._account)
        with ExitStack() as stack:
            stack.callback(self._reap)
            self.socket_directory = folder = _private_folder(self._account)
            self.data_directory = folder / "data"
            self._group = stack.enter_context(guarded(folder=str(folder)))
            stack.enter_context(overrides_hidden())
            # Root writes its files before it hands the folder over. Afterwards, the new owner could
            # swap them for symlinks.
            self._log = stack.enter_context((folder / "server.log").open("a+b", buffering=0))
            (folder / "password").write_text(self._password)
            self._account.take(folder / "password")
            self._account.take(folder)
            self._create_cluster()
            (folder / "password").unlink()
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        """Start a stopped server with the current `settings`; wait until it takes connections."""
        if self._postmaster is not None and self._postmaster.poll() is None:
            return
        settings = {
            "listen_addresses": "",
            "unix_socket_directories": str(self.socket_directory),
            "unix_socket_permissions": "0700",
            "port": str(self.port),
            **self.settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        self._postmaster = postmaster = self.spawn("postgres", "-D", self.data_directory, *options)
        deadline = time.monotonic() + START_SECONDS
        while not self._is_ready(postmaster.pid):
            if postmaster.poll() is not None or time.monotonic() > deadline:
                raise PostgresUnavailable(f"PostgreSQL did not start:\n{self.log()[-2000:]}")
            time.sleep(0.005)

    def stop(self, mode: Literal["fast", "immediate"] = "fast") -> None:
        """Stop the server and keep its data. After "immediate", it starts as after a crash."""
        signals = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}
        if mode not in signals:
            raise ValueError(f"mode must be 'fast' or 'immediate', not {mode!r}")
        if self._postmaster is not None:
            self._postmaster.send_signal(signals[mode])
            self._postmaster.wait()

    def standby(self, settings: Mapping[str, str] | None = None) -> "PostgresServer":
        """A streaming replica, to enter with `with`. `SELECT pg_promote()` makes it a primary."""
        return _Standby(self, settings or {})

    def spawn(
        self, program: str | Path, *arguments: str | Path, **popen_options: Any
    ) -> subprocess.Popen[str]:
        """Start a program as the server's user. It is stopped at the end of the block.

        A bare name is looked up in `bin_directory`, then on PATH. PostgreSQL's client programs
        connect to this server unless told otherwise. Output goes to `log()`.
        """
        options: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "stdout": self._log,
            "stderr": subprocess.STDOUT,
            "cwd": self.socket_directory,
            "env": self._environment(),
            "process_group": self._group,
            **self._account.popen_options,
            **popen_options,
        }
        process = subprocess.Popen([program, *arguments], text=True, **options)
        self._programs.append(process)
        return process

    def run(self, program: str | Path, *arguments: str | Path) -> str:
        """Like `spawn()`, but wait for the program to succeed and return its output."""
        process = self.spawn(program, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate()
        if process.returncode != 0:
            raise PostgresUnavailable(f"{program} exited with {process.returncode}:\n{errors}")
        return output

    def log(self) -> str:
        """All that the server and spawned programs have printed."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def _create_cluster(self) -> None:
        self.run(
            "initdb",
            f"--pgdata={self.data_directory}",
            f"--username={SUPERUSER}",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            f"--locale={'en_US.UTF-8' if sys.platform == 'darwin' else 'C.UTF-8'}",
            "--no-sync",  # concerns initdb's own writes only
        )

    def _environment(self) -> dict[str, str]:
        # Other programs of a shared account such as `nobody` can read the server's environment, so
        # it inherits none of the caller's secrets.
        libraries = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        return {
            **libraries,
            "PATH": os.pathsep.join([str(self.bin_directory), *os.get_exec_path()]),
            "HOME": str(self.socket_directory),
            "LC_ALL": "C",
            "TZ": "UTC",
            "PGHOST": str(self.socket_directory),
            "PGPORT": str(self.port),
            "PGUSER": SUPERUSER,
            "PGPASSWORD": self._password,
        }

    def _is_ready(self, pid: int) -> bool:
        """Read the lock file as pg_ctl does: its first line is the pid, its eighth the status."""
        try:
            lines = (self.data_directory / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) > 7 and lines[0] == str(pid) and lines[7].strip() in ("ready", "standby")

    def _reap(self) -> None:
        while self._programs:
            self._programs.pop().poll()


class _Standby(PostgresServer):
    def __init__(self, primary: PostgresServer, settings: Mapping[str, str]) -> None:
        super().__init__(settings={**primary.settings, **settings})
        self._primary = primary
        self._wanted_version = primary.version
        self._password = primary._password

    def _create_cluster(self) -> None:
        self.run(
            "pg_basebackup",
            f"--pgdata={self.data_directory}",
            f"--host={self._primary.socket_directory}",
            f"--port={self._primary.port}",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        )


def _private_folder(account: Account) -> Path:
    for parent in (Path(tempfile.gettempdir()).resolve(), *SHARED_FOLDERS):
        fits = _FITS_A_SOCKET.fullmatch(str(parent))
        if fits and os.access(parent, os.W_OK) and account.can_enter(parent):
            return Path(tempfile.mkdtemp(prefix="sqla-queue-", dir=parent)).resolve()
    raise PostgresUnavailable(
        f"Found no temporary folder for PostgreSQL. Set TMPDIR to a short, plain path that user "
        f"{account.uid} can enter."
    )
