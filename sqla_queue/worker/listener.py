"""Wakes the worker when a job is enqueued or cancelled. Polling covers whatever it misses."""

from collections.abc import Sequence

from sqlalchemy import Engine

from sqla_queue.connections.notifications import (
    LISTENING_SETTINGS,
    ListeningConnection,
    Notification,
)
from sqla_queue.jobs.notify import CANCELLED, WakeUp, channel
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.leases import Leases
from sqla_queue.worker.service import Service, Siblings, logger
from sqla_queue.worker.tenants.roster import Roster

_STOP_CHECK = 0.1
_PING_EVERY = 1.0
_POLL_EVERY = 1.0


class Listener(Service):
    name = "listener"
    connection_settings = LISTENING_SETTINGS

    def __init__(
        self,
        engine: Engine,
        consumers: Sequence[Consumer | Roster],
        claimer: Claimer,
        leases: Leases,
        siblings: Siblings,
    ) -> None:
        super().__init__([engine], siblings)
        self._connection = ListeningConnection(self.databases[engine], ping_every=_PING_EVERY)
        self._consumers = consumers
        self._claimer = claimer
        self._leases = leases

    def step(self) -> float:
        if self._connection.is_deaf:
            # Polling slows down while a queue is idle. With no notifications, it must not.
            self._hint_all()
            return _POLL_EVERY
        with self._connection.closing_on_error():
            if self._connection.is_open:
                self._pass_on(self._connection.wait(_STOP_CHECK))
            else:
                self._connect()
        return 0.0

    def _connect(self) -> None:
        self._connection.open({channel(each.definition.columns) for each in self._consumers})
        if self._connection.is_deaf:
            logger.info(
                "LISTEN hears nothing through this connection pooler, so this worker polls. "
                "For instant wake-ups, give it a listen URL that leads to PostgreSQL itself, "
                "or to a pooler in session mode"
            )
        # Jobs may have been enqueued or cancelled while nobody was listening.
        self._hint_all()
        self._leases.renew_now()

    def _pass_on(self, arrived: list[Notification]) -> None:
        wake_ups = {(each.channel, WakeUp.of(each.payload)) for each in set(arrived)}
        for consumer in self._consumers:
            its_channel = channel(consumer.definition.columns)
            for schema in {each.schema for name, each in wake_ups if name == its_channel}:
                self._hint(consumer, schema)
        # Renewing the leases is how the worker learns which of its jobs were cancelled.
        if any(each.hint == CANCELLED for _, each in wake_ups):
            self._leases.renew_now()

    def _hint_all(self) -> None:
        for consumer in self._consumers:
            self._hint(consumer, None)

    def _hint(self, consumer: Consumer | Roster, schema: str | None) -> None:
        if isinstance(consumer, Roster):
            consumer.hint(schema)
        else:
            self._claimer.hint(consumer)
