"""Noticing jobs that a worker leaves lying although it has a slot for them.

A worker that is not healthy may get restarted, so this errs on the side of silence. It looks only
while the worker has room and knows of nothing to claim, and a job has to stay through every look.
"""

import math
import time

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.retrying import brief
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db import registry
from sqla_queue.db.catalog import limit_waits
from sqla_queue.db.savepoints import savepoint
from sqla_queue.jobs import presence
from sqla_queue.queries.startable import (
    SEE_ALL_ROWS,
    Startable,
    cause_of,
    hidden_by_row_security,
    startable,
)
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import WorkerSettings

STUCK_AFTER = 30.0
LOOK_EVERY = 5.0
_FEWEST_LOOKS = 3
_TIMEOUT = 0.5
_SPACING = 50
"""A slow look, as behind an old snapshot, is followed by a pause this many times as long."""
_HIDDEN = "hidden"


def present_names(definition: QueueDefinition) -> dict[str, str]:
    """The name of each task that was renamed, by its former names."""
    return {alias: each.name for each in definition.handlers.values() for alias in each.aliases}


class StuckJobWatch:
    """The periodic call that watches one queue. Any thread may read its attributes."""

    def __init__(self, claimer: Claimer, consumer: Consumer, settings: WorkerSettings) -> None:
        self._claimer = claimer
        self._consumer = consumer
        self._queues = settings.queues
        self.problem: str | None = None
        self._room_since = math.inf
        self._load: tuple[int, int] | None = None
        self._loaded_at = time.monotonic()
        """When the worker was last found to have started or ended a job."""
        self._sightings: dict[object, tuple[float, int]] = {}
        """For each mark, when it was first seen and in how many looks."""
        self._hidden = 0.0

    @property
    def has_had_room_for(self) -> float:
        return max(0.0, time.monotonic() - self._room_since)

    def __call__(self, database: ServiceConnection) -> float:
        now = time.monotonic()
        earlier, self._sightings = self._sightings, {}
        if not self._has_room(now):
            self.problem, self._room_since = None, math.inf
            return LOOK_EVERY
        self._room_since = min(now, self._room_since)
        with database.transaction() as connection:
            try:
                with savepoint(connection):
                    limit_waits(connection, _TIMEOUT)
                    self.problem = self._look(connection, earlier, now)
            except DBAPIError as error:
                if connection.invalidated:
                    raise
                # This says nothing about the jobs, and must not count against the worker.
                logger.debug("Could not look for stuck jobs: %s", brief(error))
                self.problem = None
        return max(LOOK_EVERY, _SPACING * min(time.monotonic() - now, _TIMEOUT))

    def _has_room(self, now: float) -> bool:
        claimer, before = self._claimer, self._load
        self._load = (claimer.running, claimer.jobs_ended)
        if self._load != before:
            self._loaded_at = now
        # A worker that knows of due jobs and yet gets none has room too.
        is_resting = self._consumer.is_idle or self._load == before
        return before is not None and claimer.free_slots > 0 and is_resting

    def _look(
        self, connection: Connection, earlier: dict[object, tuple[float, int]], now: float
    ) -> str | None:
        def has_stayed(mark: object) -> bool:
            since, looks = earlier.get(mark, (now, 0))
            self._sightings[mark] = (since, looks + 1)
            return now - since >= STUCK_AFTER and looks + 1 >= _FEWEST_LOOKS

        c, names = self._consumer.columns, present_names(self._consumer.definition)
        ours = filter(self._is_ours, startable(connection, c, names))
        refusals = self._consumer.held.refused.report()
        stuck = [job for job in ours if has_stayed(job.mark) and not job.may_be_among(refusals)]
        if self._are_jobs_hidden(connection) and has_stayed(_HIDDEN):
            return f"row-level security hides the jobs of {c.table.name} from it. {SEE_ALL_ROWS}"
        for job in stuck[:10]:
            cause = cause_of(connection, c, job)
            # A transaction may hold up the jobs that it touched, as long as others go on.
            if not cause.is_lock or now - self._loaded_at >= STUCK_AFTER:
                return f"it has a free slot, yet {job} and doesn't start: {cause.summary}"
        return None

    def _is_ours(self, job: Startable) -> bool:
        if self._consumer.columns.as_jobs is None:
            return True
        is_worked = not self._queues or job.queue in self._queues
        return is_worked and job.task in self._consumer.definition.handlers

    def _are_jobs_hidden(self, connection: Connection) -> bool:
        """Whether there are due jobs that this worker cannot see, and that nobody else takes."""
        c, before = self._consumer.columns, self._hidden
        self._hidden = hidden_by_row_security(connection, c)
        if not self._hidden or self._hidden < before:
            return False
        if self._hidden == math.inf:
            return True
        # Their queues cannot be seen either, so any pause or any busy worker may account for them.
        is_paused = connection.execute(registry.entries(c, registry.Kind.PAUSE)).first()
        workers = presence.workers(connection, c)
        return not (is_paused or any(each.is_alive and each.running for each in workers))
