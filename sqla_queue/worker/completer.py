"""The service that writes large batches of completions while the claimer claims."""

from collections import deque
from collections.abc import Callable, Collection

from sqlalchemy import Engine

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.worker.service import Service, Siblings

Write = Callable[[ServiceConnection], None]


class Completer(Service):
    """It takes one batch at a time, so that outcomes cannot pile up, and connects on first use."""

    name = "completer"

    def __init__(
        self, engines: Collection[Engine], siblings: Siblings, on_written: Callable[[], None]
    ) -> None:
        super().__init__(engines, siblings)
        self._on_written = on_written
        self._writes: deque[tuple[Engine, Write]] = deque()

    def offer(self, engine: Engine, write: Write) -> bool:
        """Start `write` in the background, or return false if busy. `write` must not raise."""
        if self._writes:
            return False
        self._writes.append((engine, write))
        self.wake()
        return True

    def step(self) -> float:
        while self._writes:
            engine, write = self._writes[0]
            write(self.databases[engine])
            self._writes.popleft()
            self._on_written()
        return 1.0
