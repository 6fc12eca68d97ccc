"""What metrics, traces and logs all want to know of an attempt."""

from sqla_queue.base_queue import BaseQueue
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.observers import Observer
from sqla_queue.jobs.retry import HANDED_BACK


def observe_once(queue: BaseQueue, observer: Observer) -> None:
    """Register the observer unless the queue has an equal one."""
    if observer not in queue._definition.observers:
        queue._definition.observers += (observer,)


def outcome(job: ClaimedJob) -> str:
    """Whether a job that has run is done, failed, dead, snoozed or interrupted."""
    requeue = job.requeue
    if requeue is None or job.is_stored:
        return "done"
    if job.cancelled or requeue is HANDED_BACK:
        return "interrupted"
    if requeue.free:
        return "failed" if requeue.failure else "snoozed"
    return failed_or_dead(job, is_fatal=requeue.fatal)


def failed_or_dead(job: ClaimedJob, *, is_fatal: bool) -> str:
    return "dead" if is_fatal or job.attempt >= job.max_attempts else "failed"
