"""A lone worker's sidecar: a process that renews its leases while a handler holds the GIL."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from sqla_queue.base_queue import BaseQueue
from sqla_queue.processes.lease_keeper import LeaseKeeper
from sqla_queue.processes.watched_process import WatchedProcess
from sqla_queue.processes.watched_worker import WatchedWorker
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import WorkerOptions, WorkerSettings
from sqla_queue.worker.stop_signals import STOP_SIGNALS

_CHANNEL = "SQLA_QUEUE_SIDECAR_CHANNEL"


@contextmanager
def with_sidecar(
    queues: Sequence[BaseQueue], options: WorkerOptions, command: Sequence[str]
) -> Iterator[WatchedWorker]:
    """Give a worker to run in this process, which a sidecar watches.

    The sidecar is forked, so that it shares memory and need not import the application again. On
    macOS, system libraries that libpq calls crash after a fork. There the sidecar is a new program:
    `command`, which must call `serve_if_sidecar()`.
    """
    ours, theirs = Pipe()
    worker, pid = WatchedWorker(queues, options, ours), os.getpid()
    if sys.platform == "darwin":
        sidecar = _spawn(command, theirs)
    elif (sidecar := os.fork()) == 0:
        ours.close()
        _serve(queues, options, pid, theirs)
    theirs.close()
    try:
        yield worker
    finally:
        # The application may already have reaped the sidecar along with its own children.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(sidecar, signal.SIGKILL)
            os.waitpid(sidecar, 0)


def serve_if_sidecar(queues: Sequence[BaseQueue], options: WorkerOptions) -> None:
    """Return only if this process was not started as a sidecar."""
    if descriptor := os.environ.pop(_CHANNEL, None):
        _serve(queues, options, os.getppid(), Connection(int(descriptor)))


def _spawn(command: Sequence[str], channel: Connection) -> int:
    os.set_inheritable(channel.fileno(), True)
    environment = {**os.environ, _CHANNEL: str(channel.fileno())}
    # Stop signals are blocked, so that none can end it while it imports the application.
    return os.posix_spawn(command[0], [*command], environment, setsigmask=STOP_SIGNALS)


def _serve(
    queues: Sequence[BaseQueue], options: WorkerOptions, pid: int, channel: Connection
) -> None:
    try:
        # The sidecar ignores stop signals, as it is needed until the worker has finished its jobs.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        process, lease = WatchedProcess(pid, channel), WorkerSettings.of(options).lease
        LeaseKeeper([queue._definition for queue in queues], lease, lambda: [process]).start()
        while os.getppid() == pid and not process.has_hung_up:
            channel.poll(1.0)
            process.receive()
    except Exception:
        logger.exception("The worker's sidecar has failed")
    finally:
        # Skip the application's exit handlers, which only the worker's process should run.
        os._exit(0)
