"""Logging failed attempts, and the deaths of jobs that no handler was there to see."""

import logging
from collections.abc import Mapping
from typing import Protocol

from sqlalchemy import Connection, select

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import Key, QueueColumns, per_model
from sqla_queue.status import Status

logger = get_logger("sqla_queue.job")


class Attempt(Protocol):
    task: str
    queue: str
    attempt: int
    max_attempts: int

    @property
    def id(self) -> object: ...


def log_failure(job: Attempt, error: BaseException, *, is_fatal: bool = False) -> None:
    is_last = is_fatal or job.attempt >= job.max_attempts
    logger.log(
        logging.ERROR if is_last else logging.WARNING,
        "Job %s (%s) failed on attempt %d of %d%s",
        *(job.id, job.task, job.attempt, job.max_attempts, " and is dead" if is_last else ""),
        exc_info=(type(error), error, error.__traceback__),
        extra={"job_id": job.id, "task": job.task, "queue": job.queue, "attempt": job.attempt},
    )


def log_deaths(connection: Connection, c: QueueColumns, statuses: Mapping[Key, Status]) -> None:
    """Log each of these jobs that is now dead, with the error that its row keeps."""
    if not (dead := [key for key, status in statuses.items() if status == Status.DEAD]):
        return
    rows = connection.execute(_described(c), key_parameters("dead", c, dead))
    for *key, task, queue, attempt, error in rows:
        job_id = key[0] if len(key) == 1 else tuple(key)
        fields = {"job_id": job_id, "task": task, "queue": queue, "attempt": attempt}
        logger.error("Job %s (%s) is dead: %s", job_id, task, error, extra=fields)


@per_model
def _described(c: QueueColumns) -> AnySelect:
    described = select(*c.keys, c.task_in(c.table), c.queue_in(c.table), c.attempts, c.last_error)
    return described.where(same_row(c, unnest("dead", key_types(c))))
