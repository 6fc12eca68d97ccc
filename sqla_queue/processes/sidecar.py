"""A lone worker's sidecar: a fork that renews its leases while a handler holds the GIL."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from sqla_queue.processes.lease_keeper import LeaseKeeper
from sqla_queue.processes.watched_process import WatchedProcess
from sqla_queue.processes.watched_worker import WatchedWorker
from sqla_queue.worker.definition import Workable, definition_of
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import WorkerOptions, WorkerSettings
from sqla_queue.worker.signals import STOP_SIGNALS


def run_with_sidecar(sources: Sequence[Workable], options: WorkerOptions) -> None:
    """Work in this process. A fork shares its memory, and needn't load the application again."""
    ours, theirs = Pipe()
    worker, pid = WatchedWorker(sources, options, ours), os.getpid()
    if (sidecar := os.fork()) == 0:
        try:
            ours.close()
            _watch(sources, WorkerSettings.of(options).lease, pid, theirs)
        except Exception:
            logger.exception("The worker's sidecar has failed")
        finally:
            os._exit(0)  # the application's exit handlers are the worker's to run
    theirs.close()
    try:
        worker.run()
    finally:
        with suppress(ProcessLookupError, ChildProcessError):  # the application may reap children
            os.kill(sidecar, signal.SIGKILL)
            os.waitpid(sidecar, 0)


def _watch(sources: Sequence[Workable], lease: float, pid: int, channel: Connection) -> None:
    for number in STOP_SIGNALS:  # it is still needed while the worker finishes its jobs
        signal.signal(number, signal.SIG_IGN)
    process = WatchedProcess(pid, channel)
    LeaseKeeper([definition_of(source) for source in sources], lease, lambda: [process]).start()
    while os.getppid() == pid and not process.has_hung_up:
        channel.poll(1.0)
        process.receive()
