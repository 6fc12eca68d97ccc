"""Observers, which are told of jobs after they have run. Metrics and log fields are built on them.

An `around` hook costs more than a small job does, and keeps jobs from sharing their loads and
commits. So an observed run only notes its times, and an observer gets many jobs in one call.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from time import perf_counter

from sqla_queue.handling.environment import current_transaction
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.runner import Jobs, Runner
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.jobs.failure_log import logger

Observer = Callable[[Jobs], None]
"""Takes jobs of one queue and schema that have their outcomes. A worker's claimer calls it."""

_running: ContextVar[ClaimedJob | None] = ContextVar("sqla_queue.observed", default=None)


class ObservedRunner(Runner):
    def run(self, jobs: Jobs, declined: JobTransaction | None = None) -> JobTransaction | None:
        first = jobs[0]
        first.started, outside = first.started or perf_counter(), _running.set(first)
        try:
            return Runner.run(self, jobs, declined)
        finally:
            first.ended = perf_counter()
            _running.reset(outside)

    async def run_async(
        self, jobs: Jobs, declined: JobTransaction | None = None
    ) -> JobTransaction | None:
        first = jobs[0]
        first.started, outside = first.started or perf_counter(), _running.set(first)
        try:
            return await Runner.run_async(self, jobs, declined)
        finally:
            first.ended = perf_counter()
            _running.reset(outside)


def running_job() -> ClaimedJob | None:
    """The observed job that the caller is a part of. For a batch, the first of its present call."""
    job, transaction = _running.get(), current_transaction.get()
    return transaction.jobs[0] if job and transaction else job


def tell(observers: Sequence[Observer], jobs: Jobs) -> None:
    for observer in observers:
        try:
            observer(jobs)
        except Exception:
            logger.exception("%d attempts are missing from the metrics or the log", len(jobs))
