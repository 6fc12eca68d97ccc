"""What a supervisor or sidecar knows of a worker process, from the messages it sends."""

import time
from multiprocessing.connection import Connection

import psutil

from sqla_queue.processes import messages

_NOT_RUNNING = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
_LEAST_ALLOWANCE, _MOST_ALLOWANCE = 1.0, 10.0


class WatchedProcess:
    def __init__(self, pid: int, channel: Connection) -> None:
        self.channel = channel
        self.hello: messages.Hello | None = None
        self.retiring: messages.Retiring | None = None
        self.lifespan_error: str | None = None
        self.tokens: set[int] = set()
        self._busy_schemas: set[str | None] = set()
        self._serving: dict[int, messages.Serving] = {}
        self.heard_at = time.monotonic()
        self.has_hung_up = self.has_said_goodbye = False
        self._process = psutil.Process(pid)
        self._kill_at: dict[int, tuple[float, messages.Began]] = {}

    def receive(self) -> None:
        """Read all the messages that the worker has sent."""
        try:
            while not self.has_hung_up and self.channel.poll():
                self._note(self.channel.recv())
        except (EOFError, OSError):
            self.has_hung_up = True

    @property
    def is_silent(self) -> bool:
        """Whether the worker's pulses have stopped, so that somebody else must renew its leases.

        This turns true while at least a third of each lease is still left.
        """
        if self.hello is None:
            return False
        return time.monotonic() - self.heard_at > min(1.0, self.hello.lease / 4)

    @property
    def is_running(self) -> bool:
        try:
            return self._process.is_running() and self._process.status() not in _NOT_RUNNING
        except psutil.NoSuchProcess:
            return False

    def schemas(self, table: str) -> list[str]:
        """The schemas in which it may hold this table's jobs, those where it last did first."""
        served = {name for s in self._serving.values() if s.table == table for name in s.schemas}
        return sorted(served, key=lambda name: name not in self._busy_schemas)

    def overdue(self) -> list[messages.Began]:
        """Return the handlers that are past their timeout and an allowance for cleaning up."""
        now = time.monotonic()
        return [began for kill_at, began in self._kill_at.values() if kill_at <= now]

    def _note(self, message: messages.Report) -> None:
        match message:
            case messages.Hello():
                self.hello, self.heard_at = message, time.monotonic()
            case messages.Pulse(tokens, schemas):
                self.tokens, self._busy_schemas, self.heard_at = tokens, schemas, time.monotonic()
            case messages.Serving(queue):
                self._serving = self._serving | {queue: message}
            case messages.Began(run, timeout=timeout, left=left):
                allowance = min(max(_LEAST_ALLOWANCE, timeout / 10), _MOST_ALLOWANCE)
                self._kill_at[run] = (time.monotonic() + left + allowance, message)
            case messages.Returned(run):
                self._kill_at.pop(run, None)
            case messages.Retiring():
                self.retiring = message
            case messages.LifespanFailed(cause):
                self.lifespan_error = cause
            case messages.Goodbye():
                self.has_said_goodbye = True
