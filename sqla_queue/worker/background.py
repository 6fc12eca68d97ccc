"""A service that does slow work for the claimer, so that claims go on meanwhile."""

from collections import deque
from collections.abc import Callable, Collection, Mapping

from sqlalchemy import Engine

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.worker.service import Service, Siblings

Work = Callable[[ServiceConnection], None]


class Background(Service):
    """It refuses work while it is busy, so that none piles up, and connects on first use."""

    def __init__(
        self,
        name: str,
        engines: Collection[Engine],
        siblings: Siblings,
        on_done: Callable[[], None],
        connection_settings: Mapping[str, str] = Service.connection_settings,
    ) -> None:
        self.name, self.connection_settings = name, connection_settings
        super().__init__(engines, siblings)
        self._on_done = on_done
        self._work: deque[tuple[Engine, Work]] = deque()

    def offer(self, engine: Engine, work: Work, behind: int = 0) -> bool:
        """Start `work`, which must not raise, or return false if more than `behind` are ahead."""
        if len(self._work) > behind:
            return False
        self._work.append((engine, work))
        self.wake()
        return True

    def step(self) -> float:
        while self._work:
            engine, work = self._work[0]
            work(self.databases[engine])
            self._work.popleft()
            self._on_done()
        return 1.0
