"""The service that writes large batches of completions while the claimer claims."""

from collections import deque
from collections.abc import Callable, Collection

from sqlalchemy import Engine

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.worker.service import Service

Errand = Callable[[ServiceConnection], None]


class Completer(Service):
    """Takes one batch at a time, so unwritten outcomes cannot pile up. Connects on first use."""

    name = "completer"

    def __init__(self, engines: Collection[Engine], on_written: Callable[[], None]) -> None:
        super().__init__(engines)
        self._on_written = on_written
        self._errands: deque[tuple[Engine, Errand]] = deque()

    def offer(self, engine: Engine, errand: Errand) -> bool:
        """Run `errand` in the background, unless another is under way. It must not raise."""
        if self._errands:
            return False
        self._errands.append((engine, errand))
        self.wake()
        return True

    def step(self) -> float:
        while self._errands:
            engine, errand = self._errands[0]
            errand(self.databases[engine])
            self._errands.popleft()
            self._on_written()
        return 1.0
