"""The service that turns notifications into hints. Polling covers whatever it misses."""

from collections.abc import Sequence

from sqlalchemy import Engine

from sqla_queue.connections.notifications import Notifications
from sqla_queue.operations.announce import CANCELLED, channel
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.feed import Feed
from sqla_queue.worker.leases import Leases
from sqla_queue.worker.service import Service

_STOP_CHECK = 0.1


class Listener(Service):
    name = "listener"

    def __init__(
        self, engine: Engine, feeds: Sequence[Feed], claimer: Claimer, leases: Leases
    ) -> None:
        super().__init__([engine])
        self._link = self.links[engine]
        self._feeds = feeds
        self._claimer = claimer
        self._leases = leases
        self._notifications: Notifications | None = None

    def prepare(self) -> None:
        self._listen()

    def step(self) -> float:
        try:
            arrived = (self._notifications or self._listen()).wait(_STOP_CHECK)
        except Exception:
            self._notifications = None
            self._link.close()
            raise
        channels = {notification.channel for notification in arrived}
        for feed in self._feeds:
            if channel(feed.columns) in channels:
                self._claimer.hint(feed)
        if any(notification.payload == CANCELLED for notification in arrived):
            self._leases.renew_now()
        return 0.0

    def _listen(self) -> Notifications:
        with self._link.statement() as connection:
            channels = {channel(feed.columns) for feed in self._feeds}
            self._notifications = Notifications(connection, channels)
        for feed in self._feeds:  # for what was sent while nobody listened
            self._claimer.hint(feed)
        return self._notifications
