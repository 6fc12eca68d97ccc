"""conda-forge's build of PostgreSQL, downloaded once per user and version."""

import logging
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from sqla_queue.testing.postgres.account import Account
from sqla_queue.testing.postgres.environment import URL_VARIABLE, PostgresUnavailable
from sqla_queue.testing.postgres.guardian import guarded, helper_command

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger(__name__)

SHARED_FOLDERS = (Path("/var/tmp"), Path("/tmp"))


def conda_binaries(version: int, account: Account) -> Path:
    """The folder with that version's programs, installed first if it isn't cached."""
    prefix = cache_folder(account) / f"postgresql-{version}"
    complete = prefix / ".complete"
    lock = os.open(prefix.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and (prefix / "bin/postgres").exists()):
            _install(version, prefix, lock)
            complete.touch()
    finally:
        os.close(lock)
    return prefix / "bin"


def cache_folder(account: Account) -> Path:
    """A folder that only we can write to and that the server's user can read.

    The usual cache won't do when it is read-only, or inside root's closed home.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    candidates = [usual / "sqla-queue"]
    candidates += [shared / f"sqla-queue-cache-{os.geteuid()}" for shared in SHARED_FOLDERS]
    for folder in candidates:
        if folder.is_absolute() and _claim(folder, account):
            return folder
    raise PostgresUnavailable(
        f"None of {', '.join(map(str, candidates))} can hold PostgreSQL. Set XDG_CACHE_HOME to a "
        f"folder that only you can write to and that user {account.uid} can read."
    )


def _claim(folder: Path, account: Account) -> bool:
    try:
        parent = next(filter(os.path.exists, folder.parents))
        if parent.stat().st_uid not in (0, os.geteuid()) or not account.can_enter(parent):
            return False
        if not os.path.lexists(folder):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        found = folder.lstat()
        # The programs in this folder get run, so no other user may have been able to put them
        # there.
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
            return False
        folder.chmod(0o755)  # whatever the umask was
    except OSError:
        return False
    return account.can_enter(folder)


def _install(version: int, prefix: Path, lock: int) -> None:
    alternatives = f"install the PostgreSQL {version} server, or set {URL_VARIABLE}"
    if find_spec("rattler") is None:
        raise PostgresUnavailable(
            "Found no suitable PostgreSQL server on this machine. To have one downloaded, run "
            f"`pip install 'sqla-queue[testing]'`. Otherwise {alternatives}."
        )
    logger.info("Downloading PostgreSQL %d from conda-forge into %s", version, prefix)
    # A conda installation has its own path written into it, so it can't be built elsewhere and
    # renamed.
    shutil.rmtree(prefix, ignore_errors=True)
    downloads = tempfile.mkdtemp(prefix="downloads-", dir=prefix.parent)
    with guarded(folder=downloads) as group:
        result = subprocess.run(
            [*helper_command("_download.py"), f"postgresql {version}.*", str(prefix), downloads],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            umask=0o022,
            process_group=group,
            pass_fds=[lock],  # held while files are written, even if this process is killed
        )
    if result.returncode != 0:
        shutil.rmtree(prefix, ignore_errors=True)
        raise PostgresUnavailable(
            f"Could not download PostgreSQL {version} from conda-forge: {result.stderr.strip()}\n"
            f"Check the network, {alternatives}."
        )
