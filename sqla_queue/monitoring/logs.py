"""The job's fields on every log record that is made while it runs, whoever's logger it is."""

import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from sqla_queue.base_queue import BaseQueue
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.observers import running_job
from sqla_queue.jobs.failure_log import logger
from sqla_queue.monitoring.attempts import observe_once, outcome
from sqla_queue.passwords import without_passwords

__all__ = ["JobFields", "JsonFormatter", "instrument"]

FIELDS = ("job_id", "task", "queue", "attempt", "schema")

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def instrument(*queues: BaseQueue) -> None:
    """Let `JobFields` see these queues' jobs, and log each one that is done at INFO."""
    for queue in queues:
        observe_once(queue, _log_done)


class JobFields(logging.Filter):
    """Add it to a log handler. Records get `FIELDS`, which are `None` outside of a job."""

    def filter(self, record: logging.LogRecord) -> bool:
        for name, value in _fields(running_job()).items():
            vars(record).setdefault(name, value)
        return True


class JsonFormatter(logging.Formatter):
    """One JSON object a line, with the job's fields and anything else that was in `extra=`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "logger": record.name,
            "message": without_passwords(record.getMessage()),
        }
        for name, value in vars(record).items():
            if name not in _STANDARD and value is not None:
                entry.setdefault(name, value)
        if record.exc_info:
            entry["traceback"] = without_passwords(self.formatException(record.exc_info))
        return json.dumps(entry, default=str, skipkeys=True)


def _fields(job: ClaimedJob | None) -> dict[str, object]:
    if job is None:
        return dict.fromkeys(FIELDS)
    return dict(zip(FIELDS, (job.id, job.task, job.queue, job.attempt, job.schema), strict=True))


def _log_done(jobs: Sequence[ClaimedJob]) -> None:
    """A batch has one line, which names its first job."""
    if not logger.isEnabledFor(logging.INFO):
        return
    first = None
    for job in jobs:
        first = job if job.started else first
        if first and outcome(job) == "done":
            seconds = first.ended - first.started
            fields = _fields(first) | {"duration": seconds}
            logger.info("Job %s (%s) ran in %.3f s", first.id, first.task, seconds, extra=fields)
            first = None
