"""The operating system user that runs the server."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sqla_queue.testing.postgres.environment import PostgresUnavailable

if sys.platform != "win32":
    import pwd


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def for_server(cls) -> Self:
        """The current user or, as PostgreSQL refuses to run as root, an unprivileged one."""
        if os.geteuid() != 0:
            return cls(os.geteuid(), os.getegid())
        try:
            nobody = pwd.getpwnam("nobody")
        except KeyError:
            raise PostgresUnavailable(
                "PostgreSQL refuses to run as root and this machine has no user `nobody`. "
                "Run as an ordinary user, or set SQLA_QUEUE_DATABASE_URL."
            ) from None
        return cls(nobody.pw_uid, nobody.pw_gid)

    @property
    def popen_options(self) -> dict[str, Any]:
        """What makes `subprocess` start a program as this user."""
        if self.uid == os.geteuid():
            return {}
        return {"user": self.uid, "group": self.gid, "extra_groups": []}

    def can_enter(self, folder: Path) -> bool:
        command = ["/bin/sh", "-c", 'test -x "$0"', str(folder)]
        return subprocess.run(command, env={}, **self.popen_options).returncode == 0

    def take(self, path: Path) -> None:
        if self.uid != os.geteuid():
            os.chown(path, self.uid, self.gid)
