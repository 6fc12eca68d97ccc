"""Where handlers run: `def` in threads, `async def` on an event loop."""

import asyncio
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from queue import SimpleQueue

import msgspec

from sqla_queue.connections import event_loops
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.runner import Runner
from sqla_queue.handling.sharing import Load
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.jobs.failure_log import logger
from sqla_queue.worker.consumer import Consumer


class Run(msgspec.Struct, eq=False, gc=False):
    """What fills one slot: a job, or a batch of them."""

    consumer: Consumer
    runner: Runner
    jobs: Sequence[ClaimedJob]
    declined: JobTransaction | None = None
    """Set if the committer declined to share the run's commit, so that it must commit alone."""


OnEnd = Callable[[Run], None]

_STARTS_PER_TURN = 100
"""The most tasks to start in one turn of the event loop.

Starting more would block the loop, and keep enough tasks alive to set off the garbage collector.
"""


class ThreadExecutor:
    """A thread pool that grows only when no thread is idle, so that quick jobs share a few."""

    def __init__(self, most_threads: int, variables: Context, on_end: OnEnd) -> None:
        self._most_threads = most_threads
        self._on_end = on_end
        self._variables = variables
        self._runs: SimpleQueue[Run | None] = SimpleQueue()
        # Only the length matters: a deque is a counter that threads can change without a lock.
        self._idle: deque[None] = deque()
        self._threads = 0
        self._growing = threading.Lock()
        self._started: list[threading.Thread] = []

    def submit(self, runs: list[Run]) -> None:
        if not self._threads:
            self._grow()
        for run in runs:
            self._runs.put(run)

    def close(self) -> None:
        with self._growing:
            self._most_threads = 0
            for _ in range(self._threads):
                self._runs.put(None)

    def join(self, timeout: float) -> None:
        """After `close()`, give handlers whose jobs were handed back a moment to return."""
        deadline = time.monotonic() + timeout
        for thread in list(self._started):
            thread.join(max(0.0, deadline - time.monotonic()))

    def _grow(self) -> None:
        with self._growing:
            if self._threads >= self._most_threads:
                return
            self._threads += 1
            self._idle.append(None)
        name = f"sqla_queue handler {self._threads}"
        thread = threading.Thread(target=self._work, name=name, daemon=True)
        thread.start()
        self._started.append(thread)

    def _work(self) -> None:
        take, idle, variables = self._runs.get, self._idle, self._variables
        while run := take():
            idle.pop()
            if not idle and self._threads < self._most_threads:
                self._grow()
            # Each run gets a copy of the context variables, so that none leak to the next job.
            try:
                own = _variables_of(run.declined) if run.declined else variables.copy()
                unfinished = own.run(run.runner.run, run.jobs, run.declined)
            except BaseException as error:
                unfinished = None
                run.runner.fail(run.jobs, error)
            idle.append(None)
            if unfinished:
                _commit_later(run, unfinished, self._on_end, self.submit)
            else:
                self._on_end(run)


class LoopExecutor:
    def __init__(self, loop: asyncio.AbstractEventLoop, on_end: OnEnd) -> None:
        self._loop = loop
        self._on_end = on_end
        self._variables = copy_context()
        self._tasks: dict[Run, asyncio.Task[None]] = {}

    def submit(self, runs: list[Run]) -> None:
        # The loop is closed only after the worker has handed its jobs back.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._start, runs, context=self._variables)

    def interrupt(self) -> None:
        """Cancel the tasks whose jobs have been cancelled."""
        # A task that is cancelled before its first step never runs, so its jobs would get no
        # outcome. Waiting two turns of the loop lets new tasks take that step.
        self._loop.call_soon_threadsafe(self._loop.call_soon, self._interrupt)

    async def close(self, timeout: float) -> None:
        """Give cancelled handlers a moment to clean up."""
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=timeout)

    def _start(self, runs: list[Run]) -> None:
        create_task, tasks = self._loop.create_task, self._tasks
        for run in runs[:_STARTS_PER_TURN]:
            variables = _variables_of(run.declined) if run.declined else None
            tasks[run] = create_task(self._work(run), context=variables)
        if rest := runs[_STARTS_PER_TURN:]:
            self._loop.call_soon(self._start, rest)

    def _interrupt(self) -> None:
        for run, task in self._tasks.items():
            if all(job.cancelled for job in run.jobs) and not task.cancelling():
                task.cancel()

    async def _work(self, run: Run) -> None:
        try:
            unfinished = await run.runner.run_async(run.jobs, run.declined)
        except BaseException as error:
            unfinished = None
            run.runner.fail(run.jobs, error)
        del self._tasks[run]
        if unfinished:
            _commit_later(run, unfinished, self._on_end, self.submit)
        else:
            self._on_end(run)


Submit = Callable[[list[Run]], None]


def load_ahead(runs: list[Run], start: Submit) -> None:
    """Start the runs. Those with row arguments start after one SELECT has loaded all their rows.

    Each run could ask the committer for its own rows, but that costs two more thread switches.
    """
    ready, loading = [], defaultdict(list)
    for run in runs:
        if wanted := run.runner.wanted_ahead(run.jobs):
            loading[run.runner.environment.sharing].append((run, wanted))
        else:
            ready.append(run)
    for sharing, alike in loading.items():
        assert sharing
        request = Load([wanted for _, wanted in alike])
        sharing.submit(request, partial(_start_loaded, [run for run, _ in alike], request, start))
    if ready:
        start(ready)


def _start_loaded(runs: list[Run], request: Load, start: Submit) -> None:
    for run, found in zip(runs, request.found, strict=False):
        run.jobs[0].loaded = found
    start(runs)


def _commit_later(run: Run, transaction: JobTransaction, on_end: OnEnd, start: Submit) -> None:
    """Pass a run's commit to the committer. The run keeps its slot, but not its thread or task."""
    request, sharing = transaction.completion.deferred, transaction.environment.sharing
    assert request
    assert sharing

    def then() -> None:
        if not request.is_committed:
            run.declined = transaction
            start([run])
            return
        try:
            request.changes.variables.run(transaction.completion.complete)
        except BaseException:
            logger.exception("An error followed the commit of %s", run.runner.handler.name)
        run.jobs[0].ended = time.perf_counter()
        on_end(run)

    sharing.submit(request, then)


def _variables_of(declined: JobTransaction) -> Context:
    assert declined.completion.deferred
    return declined.completion.deferred.changes.variables.copy()


@contextmanager
def own_event_loop(*, for_psycopg: bool = True) -> Iterator[asyncio.AbstractEventLoop]:
    """An event loop in a thread of its own: uvloop's, if that is installed."""
    if sys.platform == "win32":  # where only the default loop can run subprocesses
        loop = event_loops.new_loop() if for_psycopg else asyncio.new_event_loop()
    else:
        loop = import_module("uvloop" if find_spec("uvloop") else "asyncio").new_event_loop()

    def serve() -> None:
        while not stopping.is_set():
            # If a task that a handler started calls `sys.exit()`, the loop must keep running.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        loop.close()

    def stop() -> None:
        stopping.set()
        loop.stop()

    stopping = threading.Event()
    threading.Thread(target=serve, name="sqla_queue event loop", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop)
