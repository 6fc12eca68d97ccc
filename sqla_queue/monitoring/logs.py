"""The job's fields on every log record that is made while it runs, whoever's logger it is."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from sqla_queue.base_queue import BaseQueue
from sqla_queue.handling.context import JobContext
from sqla_queue.jobs.failure_log import logger
from sqla_queue.monitoring.attempts import outcomes, wrap_once
from sqla_queue.passwords import without_passwords

__all__ = ["JobFields", "JsonFormatter", "instrument"]

FIELDS = ("job_id", "task", "queue", "attempt", "schema")

_current: ContextVar[JobContext[Any] | None] = ContextVar("sqla_queue.job", default=None)
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def instrument(*queues: BaseQueue) -> None:
    """Let `JobFields` see these queues' jobs, and log each one that is done at INFO."""
    for queue in queues:
        wrap_once(queue, _logged)


class JobFields(logging.Filter):
    """Add it to a log handler. Records get `FIELDS`, which are `None` outside of a job."""

    def filter(self, record: logging.LogRecord) -> bool:
        ctx = _current.get()
        for name in FIELDS:
            vars(record).setdefault(name, getattr(ctx, name, None))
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


@contextmanager
def _logged(ctx: JobContext[Any]) -> Iterator[None]:
    token, start = _current.set(ctx), time.perf_counter()
    try:
        yield
        if logger.isEnabledFor(logging.INFO) and outcomes(ctx, None)["done"]:
            seconds = time.perf_counter() - start
            fields = {name: getattr(ctx, name) for name in FIELDS} | {"duration": seconds}
            logger.info("Job %s (%s) ran in %.3f s", ctx.job_id, ctx.task, seconds, extra=fields)
    finally:
        _current.reset(token)
