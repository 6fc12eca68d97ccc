"""Cleanup that happens however this process ends, since another process does it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from os import getpid
from pathlib import Path


def helper_command(script: str) -> list[str]:
    """Run a script of this package by its path, which spares it importing SQLAlchemy."""
    return [sys.executable, "-P", str(Path(__file__).with_name(script))]


@contextmanager
def guarded(**leftovers: object) -> Iterator[int]:
    """Have `_sweep.py` remove the leftovers when the block ends or this process dies.

    Yields a process group: programs started in it are stopped first. Being a group of its own,
    it doesn't get the terminal's Ctrl-C, so a server outlasts its clients' shutdown.
    """
    with subprocess.Popen(
        [*helper_command("_sweep.py"), str(getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        process_group=0,
        bufsize=0,
    ) as sweeper:
        assert sweeper.stdin is not None
        try:
            # Through the pipe, because a command line would show a password to every user.
            sweeper.stdin.write(json.dumps(leftovers).encode() + b"\n")
            yield sweeper.pid
        finally:
            # Closing the pipe isn't enough: a forked child may hold it open too.
            sweeper.communicate(b"\n")
