"""A job, as both `sqla-queue list` and `show` print it."""

from dataclasses import fields, replace
from datetime import UTC, datetime
from typing import Any

from rich.text import Text

from sqla_queue.cli.terminal import text
from sqla_queue.monitoring.states import job_state
from sqla_queue.passwords import without_passwords
from sqla_queue.queries.filters import own_columns
from sqla_queue.queries.records import JobRecord
from sqla_queue.schema.columns import QueueColumns

_STYLES = {"processing": "cyan", "done": "green", "dead": "red", "cancelled": "dim"}
_OF_JOBS_ONLY = ("payload", "unique_key", "serial_key")


def state_text(job: JobRecord, now: datetime) -> Text:
    return text(job_state(job, now), _STYLES.get(job.status, ""))


def attempts_text(job: JobRecord) -> str:
    return f"{job.attempts}/{job.max_attempts}" if job.max_attempts else str(job.attempts)


def as_document(c: QueueColumns, job: JobRecord) -> dict[str, Any]:
    """The job as --json prints it. `columns` holds only those that the application added."""
    document = {field.name: getattr(job, field.name) for field in fields(job)}
    if c.as_jobs:
        document |= {name: job.columns[name] for name in _OF_JOBS_ONLY}
        # Only a job that has yet to start can expire.
        allowed = None if job.claimed_by else job.columns.get("expires_after")
        document["expires_at"] = allowed and job.enqueued_at.astimezone(UTC) + allowed
    document["last_error"] = job.last_error and without_passwords(job.last_error)
    document["errors"] = [
        replace(
            each,
            error=without_passwords(each.error),
            traceback=each.traceback and without_passwords(each.traceback),
        )
        for each in job.errors
    ]
    document["steps"] = [
        replace(each, error=each.error and without_passwords(each.error)) for each in job.steps
    ]
    document["waits_for"] = job.waits_for
    document["headers"] = job.columns[c.headers.key]
    document["columns"] = {name: job.columns[each.key] for name, each in own_columns(c).items()}
    return document
