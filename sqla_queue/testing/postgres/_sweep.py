"""A script that waits until its parent is done or dead, then removes what the parent left."""

import json
import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

GRACE_SECONDS = 5


def wait_for(parent: int) -> None:
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass


def programs(folder: Path) -> set[psutil.Process]:
    """The processes to stop: this group, servers that pg_ctl detached, and their children."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and (
                os.getpgid(process.pid) == os.getpid()
                or (process.name() == "postgres" and Path(process.cwd()).is_relative_to(folder))
            ):
                found.add(process)
                found.update(process.children(recursive=True))
    return set(filter(is_alive, found))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def stop(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            # An immediate shutdown frees the server's shared memory, which SIGKILL would leak.
            process.send_signal(signal.SIGQUIT if process.name() == "postgres" else signal.SIGTERM)
            process.resume()
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def remove_folder(folder: Path) -> None:
    stop(programs(folder))
    stop(programs(folder))  # whatever those started while they were being stopped
    shutil.rmtree(folder, ignore_errors=True)


def execute(statement: str, connection_options: dict[str, Any]) -> None:
    import psycopg  # slow to import, and removing a folder doesn't need it

    try:
        with psycopg.connect(**connection_options, autocommit=True) as connection:
            connection.execute(statement)
    except psycopg.Error as error:
        sys.exit(f"sqla_queue could not clean up with `{statement}`: {error}")


def main() -> None:
    # A signal to the whole process tree is meant for the parent. This process must outlive the
    # parent to clean up, and ends right after it.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Unbuffered, so that reading this line can't swallow the one that says "done".
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
        leftovers = json.loads(pipe.readline() or "{}")
    wait_for(parent=int(sys.argv[1]))
    if "folder" in leftovers:
        remove_folder(Path(leftovers["folder"]))
    if "statement" in leftovers:
        execute(leftovers["statement"], leftovers["connection_options"])


if __name__ == "__main__":
    main()
