"""What pages show of a job. Its text and values are bounded in length, and without secrets."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from markupsafe import Markup, escape

from sqla_queue.dashboard.visit import Visit
from sqla_queue.db.sessions import connection_for
from sqla_queue.monitoring.formatting import printable
from sqla_queue.monitoring.job_changes import CANCEL, offered_changes
from sqla_queue.monitoring.named_queues import works_queue
from sqla_queue.monitoring.states import job_state
from sqla_queue.passwords import HIDDEN, is_secret, masked_start, without_passwords
from sqla_queue.queries.filters import own_columns
from sqla_queue.queries.records import JobRecord, with_steps
from sqla_queue.status import Status

_LONGEST = 50_000
_SHORT = 100
_DEEPEST = 30
_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*"(:)?|-?\d[\d.eE+-]*|\b(?:true|false|null)\b)')


class Progress(msgspec.Struct):
    done: float
    total: float | None = None
    message: str | None = None


def changes(job: JobRecord, now: datetime) -> list[str]:
    """The verbs of the changes that would have an effect on this job."""
    if job.waits_for:  # another time would not end the wait
        return [CANCEL.verb]
    return offered_changes(job_state(job, now))


def for_a_list(jobs: Sequence[JobRecord], visit: Visit) -> list[JobRecord]:
    """A list says what each job waits for, and needs none of its other steps."""
    c = visit.source.columns
    return with_steps(connection_for(visit.session, c), c, jobs, only_open=True)


def has_lapsed(job: JobRecord, visit: Visit) -> bool:
    """Whether the job only seems to run, since no worker has renewed its lease."""
    ends_at = job.columns.get(visit.source.columns.lease_expires_at.key)
    return job.status == Status.PROCESSING and ends_at is not None and ends_at < visit.now


def has_worker(job: JobRecord, visit: Visit) -> bool:
    """Whether a live worker both takes the job's queue and knows its task."""
    takers = (each for each in visit.queue.workers(visit.session) if works_queue(each, job.queue))
    return any(job.task in each.tasks or not visit.source.has_tasks for each in takers)


def own_values(job: JobRecord, visit: Visit) -> dict[str, Any]:
    """The columns that the application added."""
    return {
        name: HIDDEN if is_secret(name) else job.columns[column.key]
        for name, column in own_columns(visit.source.columns).items()
    }


def arguments(job: JobRecord, visit: Visit) -> Any:
    """A job's payload. A queued row has none, so its own columns are shown instead."""
    if visit.source.has_tasks:
        return job.payload
    keys = {key.name for key in visit.source.columns.keys}
    return {name: value for name, value in own_values(job, visit).items() if name not in keys}


def progress(job: JobRecord) -> Progress | None:
    try:
        return msgspec.convert(job.progress, Progress)
    # The job has no progress, or something other than a worker wrote it.
    except msgspec.ValidationError:
        return None


def has_password(value: object) -> bool:
    return without_passwords(str(value)) != str(value)


def line(value: object, longest: int = 300) -> str:
    """One line, with control characters and marks that reverse the text spelled out."""
    return printable(masked_start(str(value), longest))


def block(value: object) -> str:
    return printable(masked_start(str(value).rstrip(), _LONGEST), multiline=True)


def summary(values: object) -> str:
    """Arguments or columns as `name=value` on one line."""
    plain = _long_ones_last(_redacted(values))
    if not isinstance(plain, dict):
        return line(_json(plain))
    return line(", ".join(f"{name}={_json(value)}" for name, value in plain.items()))


def highlighted(value: object) -> Markup:
    text, end = block(_json(_long_ones_last(_redacted(value)), indent=2)), 0
    parts: list[Markup] = []
    for token in _JSON_TOKEN.finditer(text):
        tone = "blue" if token[2] else "green" if token[1].startswith('"') else "amber"
        parts.append(escape(text[end : token.start()]))
        parts.append(Markup('<span class="toned {}">{}</span>').format(tone, token[1]))
        end = token.end()
    return Markup().join([*parts, escape(text[end:])])


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)


def _long_ones_last(values: Any) -> Any:
    """The text is cut at its end, so one large argument would otherwise hide those after it."""
    if not isinstance(values, dict):
        return values
    return dict(sorted(values.items(), key=lambda item: max(len(_json(item[1])), _SHORT)))


def _redacted(value: object, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        return "…"
    if isinstance(value, Mapping):
        return {
            str(name): HIDDEN if is_secret(name) else _redacted(item, depth + 1)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redacted(item, depth + 1) for item in value]
    return value
