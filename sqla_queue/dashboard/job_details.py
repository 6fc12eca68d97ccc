"""What pages say about one job."""

from datetime import datetime
from typing import Any

import msgspec

from sqla_queue.dashboard.visit import Visit
from sqla_queue.monitoring.states import CANCEL, JOB_CHANGES, job_state
from sqla_queue.operations.reading.filters import SCHEDULED, own_columns
from sqla_queue.operations.records import JobRecord
from sqla_queue.passwords import HIDDEN, is_secret


class Progress(msgspec.Struct):
    done: float
    total: float | None = None
    message: str | None = None


def changes(job: JobRecord, now: datetime) -> list[str]:
    """Those that would have an effect."""
    state = job_state(job, now)
    is_only_delayed = state == SCHEDULED and not job.attempts
    fitting = [CANCEL] if is_only_delayed else [each for each in JOB_CHANGES if each.fits(state)]
    return [each.verb for each in fitting]


def own_values(job: JobRecord, visit: Visit) -> dict[str, Any]:
    """The columns that the application added."""
    return {
        name: HIDDEN if is_secret(name) else job.columns[column.key]
        for name, column in own_columns(visit.source.columns).items()
    }


def arguments(job: JobRecord, visit: Visit) -> Any:
    """A job's payload. What a queued row has instead is its own columns."""
    if visit.source.has_tasks:
        return job.payload
    keys = {key.name for key in visit.source.columns.keys}
    return {name: value for name, value in own_values(job, visit).items() if name not in keys}


def progress(job: JobRecord) -> Progress | None:
    try:
        return msgspec.convert(job.progress, Progress)
    except msgspec.ValidationError:  # there is none, or something other than a worker wrote it
        return None
