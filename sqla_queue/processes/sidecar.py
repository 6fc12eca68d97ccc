"""A lone worker's sidecar: a fork that renews its leases while a handler holds the GIL."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from sqla_queue.base_queue import BaseQueue
from sqla_queue.processes.lease_keeper import LeaseKeeper
from sqla_queue.processes.watched_process import WatchedProcess
from sqla_queue.processes.watched_worker import WatchedWorker
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import WorkerOptions, WorkerSettings
from sqla_queue.worker.signals import STOP_SIGNALS


def run_with_sidecar(queues: Sequence[BaseQueue], options: WorkerOptions) -> None:
    """Run a worker in this process, with a sidecar to watch it.

    The sidecar is forked, so that it shares memory and need not import the application again.
    """
    ours, theirs = Pipe()
    worker, pid = WatchedWorker(queues, options, ours), os.getpid()
    if (sidecar := os.fork()) == 0:
        try:
            ours.close()
            _watch(queues, WorkerSettings.of(options).lease, pid, theirs)
        except Exception:
            logger.exception("The worker's sidecar has failed")
        finally:
            # Skip the application's exit handlers, which only the worker's process should run.
            os._exit(0)
    theirs.close()
    try:
        worker.run()
    finally:
        # The application may already have reaped the sidecar along with its own children.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(sidecar, signal.SIGKILL)
            os.waitpid(sidecar, 0)


def _watch(queues: Sequence[BaseQueue], lease: float, pid: int, channel: Connection) -> None:
    # The sidecar ignores stop signals, as it is needed until the worker has finished its jobs.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    process = WatchedProcess(pid, channel)
    LeaseKeeper([queue._definition for queue in queues], lease, lambda: [process]).start()
    while os.getppid() == pid and not process.has_hung_up:
        channel.poll(1.0)
        process.receive()
