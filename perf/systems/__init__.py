"""Adapters: each module here defines `Adapter`, a `System` that drives one queue."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import psycopg
import uvloop
from sqlalchemy import URL

from perf import database
from perf.workload import Handler, Workload

T = TypeVar("T")


class System(ABC):
    """Built anew in each process that takes part in a trial."""

    count_waiting: ClassVar[str]
    count_finished: str
    receipts = "receipts"  # the table in which handlers write

    def __init__(self, url: URL, load: Workload) -> None:
        self.url = url
        self.load = load
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)

    @classmethod
    def serve(cls, url: URL) -> AbstractContextManager[URL]:
        """Start any server that the system needs besides PostgreSQL, and give its address."""
        return nullcontext(url)

    @abstractmethod
    def install(self) -> None:
        """Create the schema."""

    @abstractmethod
    def enqueue(self, numbers: range) -> None:
        """Commit these jobs by the system's fastest route."""

    @abstractmethod
    def work(self, handler: Handler) -> None:
        """Be one worker process, until killed."""

    def waiting(self) -> int:
        return self._count(self.count_waiting)

    def finished(self) -> int:
        """The jobs whose success the server has recorded."""
        return self._count(self.count_finished)

    def verify(self) -> int:
        """The jobs that stay finished once the worker has been killed."""
        return self.finished()

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on this process's uvloop."""
        return self._runner.get_loop().run_until_complete(coroutine)

    @cached_property
    def _observer(self) -> psycopg.Connection[Any]:
        return database.connect(self.url)

    def _count(self, query: str) -> int:
        return int(self._observer.execute(query).fetchall()[0][0])


async def forever() -> None:
    await asyncio.Event().wait()
