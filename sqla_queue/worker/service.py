"""The loop that every background service runs."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from sqlalchemy import Engine
from tenacity import Retrying, retry_if_not_exception_type, wait_random_exponential

from sqla_queue.connections.link import Link, run_blocking
from sqla_queue.errors import QueueError

logger = logging.getLogger("sqla_queue.worker")


class Service:
    """A thread that calls `step()` until it is stopped, and tries again after errors.

    Only a `QueueError`, which no retry can mend, ends it early.
    """

    name = "service"

    def __init__(self, engines: Collection[Engine]) -> None:
        self.links = {engine: Link(engine, self.name) for engine in set(engines)}
        self.ended: Future[None] = Future()
        self.stepped_at = time.monotonic()
        self._is_stopping = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def prepare(self) -> None:
        """Runs in the service's thread before `start()` returns. An error is raised from there."""

    def step(self) -> float:
        """Do one round of work, and return the seconds until the next is due."""
        raise NotImplementedError

    def finish(self) -> None:
        """Runs in the service's thread after its last step."""

    def start(self) -> None:
        prepared: Future[None] = Future()
        name = f"sqla_queue {self.name}"
        threading.Thread(target=self._main, args=(prepared,), name=name, daemon=True).start()
        prepared.result()

    def wake(self) -> None:
        """Have the next step come now. Safe in any thread, and in signal handlers."""
        if self._wakeups.empty():
            self._wakeups.put(None)

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        self.wake()

    def stop(self) -> None:
        self.ask_to_stop()
        self.ended.exception()

    def _main(self, prepared: Future[None]) -> None:
        is_async = any(engine.dialect.is_async for engine in self.links)
        try:
            run_blocking(lambda: self._serve(prepared.set_result), with_async_driver=is_async)
        except BaseException as error:
            self.ended.set_exception(error)
            if not prepared.done():
                prepared.set_exception(error)
        else:
            self.ended.set_result(None)

    def _serve(self, on_prepared: Callable[[None], None]) -> None:
        try:
            self.prepare()
            on_prepared(None)
            while not self._is_stopping:
                try:
                    pause = self.step()
                except QueueError:
                    raise
                except Exception as error:
                    pause = self._recover(error)
                self.stepped_at = time.monotonic()
                self._sleep(pause)
            self.finish()
        finally:
            for link in self.links.values():
                link.close()

    def _recover(self, error: Exception) -> float:
        logger.warning("The %s failed and will try again: %s", self.name, error)
        retrying = Retrying(
            retry=retry_if_not_exception_type(QueueError),
            wait=wait_random_exponential(multiplier=0.05, max=2),
            stop=lambda _: self._is_stopping,
            retry_error_callback=lambda _: 0.0,
            reraise=True,
        )
        return retrying(self.step)

    def _sleep(self, seconds: float) -> None:
        if seconds > 0 and not self._is_stopping:
            with suppress(Empty):
                self._wakeups.get(timeout=seconds)
