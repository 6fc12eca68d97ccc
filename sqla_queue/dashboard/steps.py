"""A job's steps on a timeline, and sending it the message that it waits for."""

from dataclasses import dataclass
from datetime import datetime
from urllib.parse import unquote

import msgspec

from sqla_queue.dashboard.job_details import line
from sqla_queue.dashboard.visit import Notice, Visit
from sqla_queue.errors import ArgumentError
from sqla_queue.queries.parsing import key_from_text
from sqla_queue.queries.records import JobRecord
from sqla_queue.queries.steps import StepRecord

_SHOWN = 100
_NARROWEST = 1.0


@dataclass(frozen=True)
class Span:
    step: StepRecord
    seconds: float | None
    """`None` if it is not known when the step ended."""
    left: float
    """In percent of the timeline, as `width` is."""
    width: float


def timeline(job: JobRecord, now: datetime) -> list[Span]:
    """The latest steps, on an axis from the start of the first of them to the end of the last."""
    if not (steps := job.steps[-_SHOWN:]):
        return []
    waited_until = job.finished_at or now
    ends = [waited_until if each.status == "waiting" else each.finished_at for each in steps]
    start = min(step.started_at for step in steps)
    last = max(end or step.started_at for step, end in zip(steps, ends, strict=True))
    scale = 100 / max((last - start).total_seconds(), 1e-6)
    spans = []
    for step, end in zip(steps, ends, strict=True):
        seconds = None if end is None else (end - step.started_at).total_seconds()
        width = max((seconds or 0) * scale, _NARROWEST)
        left = min((step.started_at - start).total_seconds() * scale, 100 - width)
        spans.append(Span(step, seconds, round(left, 2), round(width, 2)))
    return spans


def send(visit: Visit) -> Notice:
    form, queue = visit.visitor.form, visit.source.job_queue
    if queue is None:
        raise ArgumentError("Only the jobs of a JobQueue wait for messages")
    name, typed = unquote(form.get("name", "")), form.get("message", "").strip()
    try:
        message = msgspec.json.decode(typed or "null")
    except (msgspec.DecodeError, RecursionError) as error:
        raise ArgumentError(
            f'A message is JSON, such as {{"by": "ops"}}, or "text" in double quotes. {error}'
        ) from None
    key = key_from_text(visit.source.columns, form.get("job", ""))
    if queue.send(visit.session, name, message, to=key[0]):
        return Notice("green", f"Sent the message {line(name)}.")
    return Notice("amber", "Nothing was sent, as the job has finished.")
