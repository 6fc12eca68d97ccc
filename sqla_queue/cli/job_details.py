"""What `list` and `show` say about one job."""

from dataclasses import fields
from datetime import datetime
from typing import Any

from rich.text import Text

from sqla_queue.cli.terminal import text
from sqla_queue.monitoring.states import job_state
from sqla_queue.operations.reading.filters import own_columns
from sqla_queue.operations.records import JobRecord
from sqla_queue.schema.columns import JobColumns, QueueColumns

_STYLES = {"processing": "cyan", "done": "green", "dead": "red", "cancelled": "dim"}
_OF_JOBS_ONLY = ("payload", "unique_key", "serial_key")


def state_of(job: JobRecord, now: datetime) -> Text:
    return text(job_state(job, now), _STYLES.get(job.status, ""))


def attempts_of(job: JobRecord) -> str:
    return f"{job.attempts}/{job.max_attempts}" if job.max_attempts else str(job.attempts)


def as_document(c: QueueColumns, job: JobRecord) -> dict[str, Any]:
    """For --json. `columns` has the application's own."""
    document = {field.name: getattr(job, field.name) for field in fields(job)}
    if isinstance(c, JobColumns):
        document |= {name: job.columns[name] for name in _OF_JOBS_ONLY}
    document["headers"] = job.columns[c.headers.key]
    document["columns"] = {name: job.columns[each.key] for name, each in own_columns(c).items()}
    return document
