"""One schema of a queue, as a worker sees it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.retrying import brief, is_transient
from sqla_queue.db.sqlstate import QUERY_CANCELED, is_about_locks, is_node_away, sqlstate
from sqla_queue.errors import QueueError
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.pacing import FIRST_POLL, Pacing
from sqla_queue.worker.service import logger

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 16.0
_MOST_AHEAD = 8
_FORGIVEN_AFTER = 60.0
_ROUTINE_LOCKS = 3
"""So many lock timeouts in a row are not worth a warning."""


class Tenant(Consumer):
    """A consumer that costs nothing while it has no jobs, and whose errors stay its own."""

    def __init__(self, *arguments: Any, on_hint: Callable[["Tenant"], None], **others: Any) -> None:
        super().__init__(*arguments, pacing=_RestingPacing(partial(on_hint, self)), **others)
        assert self.definition.schema is not None
        self.schema = self.definition.schema
        self.is_served = False
        """False until the roster has admitted it, and while it is set aside."""
        self.is_leaving = False
        """It is no longer listed. Its running jobs finish, and no more are claimed."""
        self.is_unfit = False
        """Its schema is missing, or behind the models."""
        self.has_news = False
        """A wake-up or the scout has told of jobs, since the rota last heard from it."""
        self.trouble: str | None = None
        self.retry_at = 0.0
        self.jobs_ended = 0
        self._failures, self._failed_at = 0, -math.inf
        self._warned_of: str | None = None

    @property
    def survey_at(self) -> float:
        return self._surveyor.due_at

    @property
    def needs_attention(self) -> bool:
        """Whether it has anything to write or to try again, now or when a job ends."""
        is_in_doubt = self._token_in_doubt is not None
        return bool(self.held or self.held.refused.outcome or self._passing_over or is_in_doubt)

    @property
    def is_briefly_away(self) -> bool:
        """Whether it was set aside for what may well pass in a moment, such as a lock."""
        is_away = not (self.is_served or self.is_unfit or self.is_leaving)
        return is_away and self._failures <= _ROUTINE_LOCKS

    def tell_of_jobs(self) -> None:
        """A hint with more behind it than the end of a job. Any thread may call this."""
        self.has_news = True
        self.hint()

    def spare_plans(self) -> None:
        """Have the completer write the completions, however few.

        The claimer then has no need to plan a second statement that both completes and claims.
        """
        self._behind = _MOST_AHEAD
        self.held.offer_done()
        self._behind = 0

    def turn(self, slots: int) -> list[ClaimedJob]:
        jobs = super().turn(slots)
        for job in jobs:
            job.schema = self.schema
        return jobs

    def ended(self, jobs: list[ClaimedJob]) -> None:
        self.jobs_ended += len(jobs)
        super().ended(jobs)

    @contextmanager
    def containing_errors(self) -> Iterator[None]:
        """Set the tenant aside after an error, unless that is every tenant's."""
        try:
            yield
        except Exception as error:
            if is_outage(error):
                raise
            self.set_aside(error)

    def set_aside(self, error: Exception) -> None:
        """Skip it until the roster finds it well again, after pauses that grow."""
        now = time.monotonic()
        if now > self._failed_at + _FORGIVEN_AFTER:
            self._failures = 0
        self._failures, self._failed_at = self._failures + 1, now
        self.retry_at = now + min(_FIRST_PAUSE * 2 ** min(self._failures - 1, 16), _LONGEST_PAUSE)
        self.is_served, self.trouble = False, brief(error)
        is_routine = is_about_locks(error) and self._failures <= _ROUTINE_LOCKS
        if self.trouble != self._warned_of and not (is_routine or self.is_leaving):
            self._warned_of = self.trouble
            logger.warning(
                "Skipping the jobs in schema %r for now: %s",
                *(self.schema, self.trouble),
                exc_info=None if isinstance(error, DBAPIError | QueueError) else error,
            )

    def serve(self) -> None:
        if self._warned_of:
            logger.info("Serving schema %r again", self.schema)
        was_set_aside = self.trouble is not None
        self.is_served, self.trouble, self._warned_of = True, None, None
        # It lost its place in line while it was away, even if it still knows of due jobs.
        if was_set_aside or not self.is_idle:
            self.tell_of_jobs()


def is_outage(error: Exception) -> bool:
    """Whether the server is away. A lock or a slow statement is the trouble of one tenant.

    So is the loss of the node of Citus that a tenant is on.
    """
    if is_node_away(error):
        return False
    return is_transient(error) and not is_about_locks(error) and sqlstate(error) != QUERY_CANCELED


class _RestingPacing(Pacing):
    """Polls once after a wake-up, for jobs whose producers held their NOTIFY back.

    From then on the scout polls for this tenant, together with the others.
    """

    def __init__(self, on_hint: Callable[[], None]) -> None:
        super().__init__()
        self._on_hint = on_hint

    def hint(self) -> None:
        super().hint()
        self._on_hint()

    def surveyed(self, seconds: float) -> None:
        has_polled = self._poll > FIRST_POLL
        super().surveyed(seconds)
        if has_polled:
            self._poll_at = math.inf
