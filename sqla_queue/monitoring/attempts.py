"""What metrics, traces and logs all want to know of an attempt that they are wrapped around."""

from collections import Counter
from typing import Any

from sqla_queue.base_queue import BaseQueue
from sqla_queue.errors import Retry, Snooze
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.context import JobContext
from sqla_queue.handling.failures import CommitRefused
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.lost_updates import RowChanged
from sqla_queue.handling.steps import Suspended
from sqla_queue.jobs.retry import HANDED_BACK

PAUSES = (Snooze, Suspended)
"""These end a run that has not failed."""


def wrap_once(queue: BaseQueue, hook: AroundHook) -> bool:
    """Register the hook unless the queue has an equal one, and return whether it was new."""
    is_new = hook not in queue._definition.around
    if is_new:
        queue.around(hook)
    return is_new


def outcomes(ctx: JobContext[Any], error: BaseException | None) -> Counter[str]:
    """How many of the context's jobs are done, failed, dead, snoozed or interrupted.

    A batch that raised has none yet: its halves are run again.
    """
    jobs = ctx._jobs
    if (
        error is not None
        and len(jobs) > 1
        and not (ctx.timed_out or isinstance(error, Snooze | Retry | CommitRefused))
    ):
        return Counter()
    transaction, failure = ctx._transaction, TimeoutError() if ctx.timed_out else error
    is_fatal = failure is not None and transaction.retry_on.is_fatal(failure, transaction)
    return Counter(_outcome(job, error, is_fatal) for job in jobs)


def _outcome(job: ClaimedJob, error: BaseException | None, is_fatal: bool) -> str:
    requeue = job.requeue
    if job.is_stored or (error is None and requeue is None):
        return "done"
    if job.cancelled or requeue is HANDED_BACK or isinstance(error, RowChanged):
        return "interrupted"
    if isinstance(error, PAUSES) or (requeue and requeue.free):
        return "snoozed"
    is_fatal |= bool(requeue and requeue.fatal)
    return "dead" if is_fatal or job.attempt >= job.max_attempts else "failed"
