"""One of a supervisor's worker processes."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from sqla_queue.processes import messages
from sqla_queue.processes.watched_process import WatchedProcess
from sqla_queue.worker.stop_signals import STOP_SIGNALS

_CHANNEL = "SQLA_QUEUE_SUPERVISOR_CHANNEL"


def channel_to_supervisor() -> Connection | None:
    """Return this process's end of the socket pair, if a supervisor started the process."""
    if (descriptor := os.environ.pop(_CHANNEL, None)) is None:
        return None
    os.set_inheritable(int(descriptor), False)
    return Connection(int(descriptor))


class Child(WatchedProcess):
    """A child is a new program, not a fork, so it shares no state with the supervisor."""

    def __init__(self, command: Sequence[str]) -> None:
        ours, theirs = Pipe()
        # Nothing is written to this pipe. The kernel closes our end if we die.
        self._lifeline, self._held_end = os.pipe()
        # The child inherits the blocked signals, so none can kill it before its handlers are set.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, _CHANNEL: str(theirs.fileno())},
                pass_fds=[theirs.fileno(), self._lifeline],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        super().__init__(self.process.pid, ours)
        fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, self.process.pid)
        self.started_at = time.monotonic()
        self.timed_out: list[messages.Began] = []
        self.was_killed = False

    @property
    def has_exited_cleanly(self) -> bool:
        return self.process.returncode == 0 and (self.has_said_goodbye or not self.hello)

    @property
    def how_it_ended(self) -> str:
        if (code := self.process.returncode) >= 0:
            return f"exited with code {code}"
        with suppress(ValueError):  # most real-time signals have no name
            return f"died of signal {-code} ({signal.Signals(-code).name})"
        return f"died of signal {-code}"

    def tell_to_stop(self, *, now: bool) -> None:
        # Sending fails if the child has just exited.
        with suppress(OSError):
            self.channel.send(messages.Stop(now))

    def kill(self) -> None:
        self.was_killed = True
        self.process.kill()

    def tie_to_supervisor(self) -> None:
        """Make sure that the child does not outlive the supervisor.

        A child normally stops when its channel closes, but a silent one may be unable to run Python
        code. While it is silent, Linux is asked to kill it with SIGIO if the lifeline pipe closes.
        """
        fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC if self.is_silent else 0)

    def close(self) -> None:
        fcntl.fcntl(self._lifeline, fcntl.F_SETFL, 0)
        os.close(self._lifeline)
        os.close(self._held_end)
        self.channel.close()
