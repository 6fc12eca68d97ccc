"""Cancelling the jobs that have expired, also in paused queues and in those that nobody works."""

from collections.abc import Callable

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.jobs import expiry
from sqla_queue.worker.definition import QueueDefinition

_EVERY = 1.0


class Expirer:
    """The periodic call that cancels the expired jobs of one table."""

    def __init__(self, definition: QueueDefinition, on_expired: Callable[[], None]) -> None:
        self._jobs = definition.columns.as_jobs
        self._by_task = definition.expiries
        self._search = expiry.Search(definition.columns)
        self._on_expired = on_expired

    def __call__(self, database: ServiceConnection) -> float:
        cancelled = 0
        if self._jobs:
            with database.statement() as connection:
                is_any_late = connection.scalar(expiry.has_overdue(self._jobs))
            if is_any_late:
                with database.transaction() as connection:
                    cancelled += expiry.cancel_some(connection, self._jobs)
        if self._by_task:
            with database.transaction() as connection:
                cancelled += self._search.step(connection, self._by_task)
        if cancelled:
            self._on_expired()
        # Claims have to walk past late jobs, so a backlog of them is cleared without a pause.
        return 0.0 if cancelled >= expiry.BATCH // 10 else _EVERY
