"""Finding PostgreSQL's server programs."""

import os
import re
import subprocess
from collections.abc import Iterator
from glob import glob
from pathlib import Path
from typing import NamedTuple

from sqla_queue.testing.postgres.account import Account
from sqla_queue.testing.postgres.conda import conda_binaries
from sqla_queue.testing.postgres.environment import VERSIONS

USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin",  # Debian, Ubuntu
    "/usr/pgsql-*/bin",  # RHEL, Fedora
    "/usr/libexec/postgresql*",  # Alpine
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
    "/usr/local/pgsql/bin",  # built from source
)


class Binaries(NamedTuple):
    folder: Path
    version: int


def find_binaries(version: int | None, account: Account) -> Binaries:
    """An installed server that the account can run, or else conda-forge's."""
    for folder in _installed():
        found = _major_version(folder, account)
        if found is not None and found >= VERSIONS[0] and version in (None, found):
            return Binaries(folder, found)
    version = version or VERSIONS[-1]
    return Binaries(conda_binaries(version, account), version)


def _installed() -> Iterator[Path]:
    usual = [folder for place in USUAL_PLACES for folder in sorted(glob(place), reverse=True)]
    for folder in [*os.get_exec_path(), *usual]:
        server = Path(folder, "postgres")
        # Client-only packages have initdb too, so `postgres` is what is looked for. It may be a
        # symlink on PATH, so the other programs are sought beside its target.
        if server.is_absolute() and os.path.isfile(server):
            home = server.resolve().parent
            if os.path.isfile(home / "initdb"):
                yield home


def _major_version(folder: Path, account: Account) -> int | None:
    try:
        banner = subprocess.check_output(
            [folder / "postgres", "--version"],
            stderr=subprocess.DEVNULL,
            text=True,
            cwd="/",
            **account.popen_options,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    match = re.search(r"\(PostgreSQL\) (\d+)", banner)
    return int(match[1]) if match else None
