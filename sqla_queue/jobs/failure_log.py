"""Logging failed attempts, and the deaths of jobs that no handler was there to see."""

import logging
import time
from collections.abc import Mapping
from functools import lru_cache
from itertools import count
from typing import Protocol

from sqlalchemy import Connection, select

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.keys import id_of, key_parameters, key_types, same_row
from sqla_queue.db.tenancy import schema_of
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import Key, QueueColumns, per_model
from sqla_queue.status import Status

logger = get_logger("sqla_queue.job")

_MOST_TRACED = 20
"""The tracebacks that are logged for one task's retries in a second. In an outage, more would
bury the rest of the log, and take most of the worker's time."""


class Attempt(Protocol):
    task: str
    queue: str
    attempt: int
    max_attempts: int
    schema: str | None

    @property
    def id(self) -> object: ...


def log_failure(job: Attempt, error: BaseException, *, is_fatal: bool = False) -> None:
    is_last = is_fatal or job.attempt >= job.max_attempts
    fields = {"job_id": job.id, "task": job.task, "queue": job.queue, "attempt": job.attempt}
    # Every death keeps its traceback. Those of retries are stored with their jobs in any case.
    is_flood = not is_last and next(_failures_in(int(time.monotonic()), job.task)) >= _MOST_TRACED
    logger.log(
        logging.ERROR if is_last else logging.WARNING,
        "Job %s (%s) failed on attempt %d of %d%s",
        *(
            in_schema(job.id, job.schema),
            job.task,
            job.attempt,
            job.max_attempts,
            " and is dead" if is_last else f" with {type(error).__name__}" if is_flood else "",
        ),
        exc_info=None if is_flood else (type(error), error, error.__traceback__),
        extra=fields | _schema_field(job.schema),
    )


@lru_cache(maxsize=1000)
def _failures_in(second: int, task: str) -> "count[int]":
    return count()


def in_schema(what: object, schema: str | None) -> object:
    """Ids and table names repeat from tenant to tenant, so a message has to say whose it means."""
    return what if schema is None else f"{what} in {schema}"


def _schema_field(schema: str | None) -> dict[str, object]:
    return {} if schema is None else {"schema": schema}


def log_deaths(connection: Connection, c: QueueColumns, statuses: Mapping[Key, Status]) -> None:
    """Log each of these jobs that is now dead, with the error that its row keeps."""
    if not (dead := [key for key, status in statuses.items() if status == Status.DEAD]):
        return
    rows = connection.execute(_described(c), key_parameters("dead", c, dead))
    schema = schema_of(connection)
    for *key, task, queue, attempt, error in rows:
        job_id = id_of(key)
        fields = {"job_id": job_id, "task": task, "queue": queue, "attempt": attempt}
        logger.error(
            "Job %s (%s) is dead: %s",
            in_schema(job_id, schema),
            task,
            error,
            extra=fields | _schema_field(schema),
        )


@per_model
def _described(c: QueueColumns) -> AnySelect:
    described = select(*c.keys, c.task_in(c.table), c.queue_in(c.table), c.attempts, c.last_error)
    return described.where(same_row(c, unnest("dead", key_types(c))))
