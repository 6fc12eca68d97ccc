"""Whether a worker is making progress. Its process can be alive while its threads are stuck."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from sqla_queue.handling.context import JobContext
from sqla_queue.handling.environment import ConnectionUse
from sqla_queue.worker.service import Service

STALLED_AFTER = 10.0
LOOP_BLOCKED_AFTER = 30.0
POOL_FULL_AFTER = 1.0


@dataclass(frozen=True)
class Health:
    """True if there are no problems."""

    problems: list[str]
    skipped: dict[str, str] = field(default_factory=dict)
    """For `schemas=`: the schemas that the worker cannot serve at present, each with the reason."""

    def __bool__(self) -> bool:
        return not self.problems


class Vitals:
    """Finds a running worker's problems. It does no I/O, so any thread may ask at any time."""

    def __init__(
        self,
        concurrency: int,
        connection_use: ConnectionUse,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._connection_use = connection_use
        self._loop = loop
        self._concurrency = concurrency
        self._timed: set[JobContext[Any]] = set()
        self._loop_asked_at: float | None = None

    @contextmanager
    def timing(self, context: JobContext[Any]) -> Iterator[None]:
        """A hook that tracks the running jobs of handlers that have a timeout."""
        self._timed.add(context)
        try:
            yield
        finally:
            self._timed.discard(context)

    def problems(self, services: Sequence[Service]) -> list[str]:
        now, problems = time.monotonic(), []
        for service in services:
            if (stalled := now - service.stepped_at) > STALLED_AFTER:
                reason = f": {service.trouble}" if service.trouble else ""
                problems.append(f"its {service.name} has been stuck for {stalled:.0f} s{reason}")
            problems += service.problems()
        if sum(context.timed_out for context in list(self._timed)) >= self._concurrency:
            problems.append("every slot is held by a job that is past its timeout")
        waits = [now - since for since in list(self._connection_use.waiting_since.values())]
        if max(waits, default=0) > POOL_FULL_AFTER:
            problems.append(
                f"{len(waits)} handlers wait for a connection from the pool, one for "
                f"{max(waits):.0f} s: raise the engine's pool_size, or lower the concurrency"
            )
        if (blocked := self._loop_blocked_for(now)) > LOOP_BLOCKED_AFTER:
            problems.append(f"its event loop has been blocked for {blocked:.0f} s")
        return problems

    def _loop_blocked_for(self, now: float) -> float:
        asked_at = self._loop_asked_at
        if asked_at is None and self._loop and not self._loop.is_closed():
            self._loop_asked_at = now
            self._loop.call_soon_threadsafe(setattr, self, "_loop_asked_at", None)
        return 0.0 if asked_at is None else now - asked_at
