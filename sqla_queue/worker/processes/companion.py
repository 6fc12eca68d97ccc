"""A lone worker's companion: a fork that renews its leases while a handler holds the GIL."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from sqla_queue.worker.processes.keeper import Keeper
from sqla_queue.worker.processes.ward import Ward
from sqla_queue.worker.processes.watched import WatchedWorker
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import WorkerOptions, WorkerSettings
from sqla_queue.worker.signals import STOP_SIGNALS
from sqla_queue.worker.worker import Workable


def run_with_companion(sources: Sequence[Workable], options: WorkerOptions) -> None:
    """Work in this process. A fork shares its memory, and needn't load the application again."""
    ours, theirs = Pipe()
    worker, pid = WatchedWorker(sources, options, ours), os.getpid()
    if (companion := os.fork()) == 0:
        try:
            ours.close()
            _accompany(sources, worker.settings, pid, theirs)
        except Exception:
            logger.exception("The worker's companion has failed")
        finally:
            os._exit(0)  # the application's exit handlers are the worker's to run
    theirs.close()
    try:
        worker.run()
    finally:
        with suppress(ProcessLookupError, ChildProcessError):  # the application may reap children
            os.kill(companion, signal.SIGKILL)
            os.waitpid(companion, 0)


def _accompany(
    sources: Sequence[Workable], settings: WorkerSettings, pid: int, channel: Connection
) -> None:
    for number in STOP_SIGNALS:  # it is still needed while the worker finishes its jobs
        signal.signal(number, signal.SIG_IGN)
    ward = Ward(pid, channel)
    Keeper([source.definition for source in sources], settings.lease, lambda: [ward]).start()
    while os.getppid() == pid and not ward.has_hung_up:
        channel.poll(1.0)
        ward.hear()
