"""The loop that every background service runs."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from types import MappingProxyType

from sqlalchemy import Engine

from sqla_queue.codec.failures import Failure
from sqla_queue.connections.retrying import brief, reconnecting
from sqla_queue.connections.service_connection import (
    STATEMENT_TIMEOUT,
    ServiceConnection,
    run_blocking,
)
from sqla_queue.errors import QueueError
from sqla_queue.loggers import get_logger

logger = get_logger("sqla_queue.worker")

Siblings = dict[Engine, list[ServiceConnection]]
"""The connections that a worker's services have to each engine. Each adds itself when made."""


class Service:
    """A thread that calls `step()` until it is stopped, and tries again after errors.

    Only a `QueueError`, which no retry can mend, ends it early.
    """

    name = "service"
    timeout = STATEMENT_TIMEOUT
    """The statement timeout of its connections, in seconds."""
    connection_settings: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self,
        engines: Collection[Engine],
        siblings: Siblings | None = None,
        on_reconnect: Callable[[Engine], None] | None = None,
    ) -> None:
        self.databases = {
            engine: ServiceConnection(
                engine,
                self.name,
                timeout=self.timeout,
                settings=self.connection_settings,
                siblings=None if siblings is None else siblings.setdefault(engine, []),
                on_reconnect=partial(on_reconnect, engine) if on_reconnect else None,
            )
            for engine in set(engines)
        }
        self.ended: Future[None] = Future()
        self.stepped_at = time.monotonic()
        self.trouble: str | None = None
        """The error after which the service is retrying, for health reports."""
        self._is_stopping = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def prepare(self) -> None:
        """Runs in the service's thread before `start()` returns. An error is raised from there."""

    def step(self) -> float:
        """Do one round of work, and return the seconds until the next is due."""
        raise NotImplementedError

    def finish(self) -> None:
        """Runs in the service's thread after its last step."""

    def problems(self) -> list[str]:
        """What the service has found wrong with the worker. Any thread may ask."""
        return []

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
        is_async = any(engine.dialect.is_async for engine in self.databases)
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
                    pause = self._step()
                except QueueError:
                    raise
                except Exception as error:
                    pause = self._recover(error)
                self.stepped_at = time.monotonic()
                self._sleep(pause)
            self.finish()
        finally:
            for database in self.databases.values():
                database.close()

    def _step(self) -> float:
        """A step may call the application's listeners, whose `sys.exit()` must not end it."""
        try:
            return self.step()
        except Exception:
            raise
        except BaseException as error:
            raise RuntimeError(Failure.of(error).message) from error

    def _recover(self, error: Exception) -> float:
        """Retry `step()` with backoff until it succeeds or the service is stopped.

        Tenacity is brought in only after an error, so that steps that succeed pay nothing for it.
        """
        first_errors, failed_at = [error], time.monotonic()

        def step_again() -> float:
            try:
                if first_errors:
                    raise first_errors.pop()
                return 0.0 if self._is_stopping else self._step()
            except Exception as latest:
                self.trouble = brief(latest)
                if self._is_stopping and not isinstance(latest, QueueError):
                    return 0.0
                raise

        pause = reconnecting(self.name, lambda: False)(step_again)
        self.trouble = None
        if (outage := time.monotonic() - failed_at) > 1 and not self._is_stopping:
            logger.info("The %s is working again after %.1f s", self.name, outage)
        return pause

    def _sleep(self, seconds: float) -> None:
        if seconds > 0 and not self._is_stopping:
            with suppress(Empty):
                self._wakeups.get(timeout=seconds)
