"""`sqla-queue worker --reload`: starting the worker anew whenever the code changes."""

import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sqla_queue.extras import needs_extra

_TIME_TO_EXIT = 5.0


def run_reloading(command: Sequence[str], grace: float, on_change: Callable[[], None]) -> None:
    """watchfiles could run the command, but only as one string, which it splits wrongly on Windows.

    A worker that has exited, as after a syntax error, is started again by the next change.
    """
    with needs_extra("reload"):
        import watchfiles
    # SIGINT too, because a shell starts its background jobs with that signal ignored.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.default_int_handler)
    changes = watchfiles.watch(Path.cwd(), watch_filter=watchfiles.PythonFilter())
    with suppress(KeyboardInterrupt):
        while True:
            with _running(command, grace):
                next(changes)
                on_change()


@contextmanager
def _running(command: Sequence[str], grace: float) -> Iterator[None]:
    process = subprocess.Popen(command)
    try:
        yield
    finally:
        process.terminate()  # on Windows, this leaves it no time to finish its jobs
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace + _TIME_TO_EXIT)
        finally:
            process.kill()
            process.wait()
