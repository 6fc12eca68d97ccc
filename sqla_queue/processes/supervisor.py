"""Keeping a number of worker processes at work."""

import math
import time
from collections.abc import Sequence
from multiprocessing.connection import wait

from tenacity import wait_exponential_jitter

from sqla_queue.base_queue import BaseQueue
from sqla_queue.errors import QueueError
from sqla_queue.jobs.backoff import delay_after
from sqla_queue.processes.child import Child
from sqla_queue.processes.lease_keeper import LeaseKeeper
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.stop_signals import stopping_on_signals

_TICK = 0.05
_RESTART_BACKOFF = wait_exponential_jitter(initial=0.1, max=5, jitter=0.1)
_STABLE_AFTER = 10.0
_MOST_FAILED_STARTS = 5
_TIME_TO_EXIT = 5.0
"""Seconds past the grace period after which a child is killed."""
_TIME_TO_SETTLE = 3.0
_CANNOT_START = "The worker processes cannot start: see the errors above"


class Supervisor:
    """Runs `command` in `processes` children, and replaces those that die, time out or retire."""

    def __init__(
        self,
        queues: Sequence[BaseQueue],
        settings: WorkerSettings,
        command: Sequence[str],
        processes: int,
    ) -> None:
        self._settings = settings
        self._command = command
        self._processes = self._wanted = processes
        self._children: list[Child] = []
        definitions = [queue._definition for queue in queues]
        self._lease_keeper = LeaseKeeper(definitions, settings.lease, lambda: list(self._children))
        self._stop_requests: list[bool] = []
        self._start_at, self._kill_at = 0.0, math.inf
        self._early_deaths = self._failed_starts = 0
        self._has_worked = False
        self._failure: str | None = None

    def run(self) -> None:
        """Raises `QueueError` if its workers cannot start, or fail while it is stopping."""
        logger.info("Starting worker processes: %d", self._processes)
        with stopping_on_signals(self._stop_requests.append):
            self._lease_keeper.start()
            try:
                while self._children or self._wanted:
                    self._step()
            finally:
                self._clean_up()
        if self._failure:
            raise QueueError(self._failure)

    def _step(self) -> None:
        while self._stop_requests:
            self._stop(now=self._stop_requests.pop(0))
        self._start_missing()
        wait([child.channel for child in self._children if not child.has_hung_up], _TICK)
        for child in list(self._children):
            has_exited = child.process.poll() is not None
            child.receive()
            if child.hello:
                self._has_worked = True
            if has_exited:
                self._on_exit(child)
            elif not child.was_killed:
                self._enforce_deadlines(child)

    def _stop(self, *, now: bool) -> None:
        self._wanted = 0
        grace = 0 if now else self._settings.grace
        self._kill_at = min(self._kill_at, time.monotonic() + grace + _TIME_TO_EXIT)
        for child in self._children:
            child.tell_to_stop(now=now)

    def _start_missing(self) -> None:
        if time.monotonic() >= self._start_at:
            # A retiring child is replaced at once, as its last job may take long.
            missing = self._wanted - sum(not child.retiring for child in self._children)
            for _ in range(min(missing, 2 * self._processes - len(self._children))):
                self._children.append(Child(self._command))

    def _enforce_deadlines(self, child: Child) -> None:
        child.tie_to_supervisor()
        if overdue := child.overdue():
            child.timed_out = overdue
            tasks = ", ".join(sorted({run.task for run in overdue}))
            logger.error("Killing process %d: %s is past its timeout", child.process.pid, tasks)
            child.kill()
        elif time.monotonic() > self._kill_at:
            logger.warning("Killing process %d, which has not stopped in time", child.process.pid)
            child.kill()

    def _on_exit(self, child: Child) -> None:
        self._children.remove(child)
        child.close()
        pid = child.process.pid
        if child.hello:
            self._failed_starts = 0
        if child.retiring and self._kill_at == math.inf:
            # In a burst, the child's last jobs may have enqueued more, so one child must follow it.
            self._wanted = max(1, self._wanted)
        # A retiring child has its replacement, so its failed clean-up counts only as a crash.
        if child.lifespan_error and not child.retiring:
            self._failure = f"The lifespan has failed: {child.lifespan_error}"
            self._stop(now=False)
        elif not child.has_exited_cleanly:
            crash = None if child.was_killed else f"Process {pid} {child.how_it_ended}"
            self._lease_keeper.settle(child, child.timed_out, crash)
            if not child.was_killed:
                self._on_crash(child)
        elif child.retiring:
            logger.info("Process %d has retired: %s", pid, child.retiring.reason)
        elif self._settings.burst:
            self._wanted = max(0, self._wanted - 1)

    def _on_crash(self, child: Child) -> None:
        code, now = child.process.returncode, time.monotonic()
        how_it_ended = child.how_it_ended
        logger.error("Process %d %s", child.process.pid, how_it_ended)
        self._failed_starts += not child.hello
        cannot_start = not self._has_worked and code > 0
        if cannot_start or self._failed_starts >= _MOST_FAILED_STARTS * self._processes:
            self._failure = self._failure or _CANNOT_START
            self._stop(now=False)
        elif self._kill_at < math.inf:
            self._failure = self._failure or f"A worker process {how_it_ended} while stopping"
        is_early = not child.hello or now - child.started_at < _STABLE_AFTER
        self._early_deaths = self._early_deaths + 1 if is_early else 1
        self._start_at = now + delay_after(
            _RESTART_BACKOFF, self._early_deaths, QueueError(how_it_ended)
        )

    def _clean_up(self) -> None:
        # Children are left only if the supervisor itself has failed.
        for child in self._children:
            child.close()
        give_up_at = time.monotonic() + _TIME_TO_SETTLE
        while self._lease_keeper.is_settling and time.monotonic() < give_up_at:
            time.sleep(_TICK)
        self._lease_keeper.stop()
