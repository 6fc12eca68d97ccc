"""The changes that a form can ask for. `Guard` has already checked that they are allowed."""

from collections.abc import Callable
from functools import partial
from urllib.parse import unquote

from starlette.responses import Response

from sqla_queue.dashboard.confirming import confirmed
from sqla_queue.dashboard.job_details import line
from sqla_queue.dashboard.plans import plan_of
from sqla_queue.dashboard.receipts import ask, once
from sqla_queue.dashboard.steps import send
from sqla_queue.dashboard.visit import Notice, Visit
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.pause import ALL_QUEUES
from sqla_queue.monitoring.job_changes import JOB_CHANGES, JobChange


def _change_jobs(change: JobChange, visit: Visit) -> Response:
    plan = plan_of(change, visit)
    return ask(visit, plan) if plan.needs_confirming else once(visit, lambda: plan.carry_out(visit))


def _pause(visit: Visit) -> Notice:
    name = _named_queue(visit)
    visit.queue.pause(visit.session, None if name == ALL_QUEUES else name)
    return Notice("green", f"Paused {_spoken(name)}. Jobs that are running carry on.")


def _resume(visit: Visit) -> Notice:
    name = _named_queue(visit)
    visit.queue.resume(visit.session, name)
    if name == ALL_QUEUES and (left := ", ".join(visit.queue.paused(visit.session))):
        return Notice("amber", f"Resumed all queues but those paused by name: {line(left)}.")
    return Notice("green", f"Resumed {_spoken(name)}.")


def _run_schedule(visit: Visit) -> Notice:
    if (queue := visit.source.job_queue) is None:
        raise ArgumentError("Only a JobQueue has schedules")
    name = unquote(visit.visitor.form.get("schedule", ""))
    job = queue.run_schedule(visit.session, name)
    return Notice("green", f"Enqueued job #{job.id} for {line(name)}.")


def _named_queue(visit: Visit) -> str:
    return unquote(visit.visitor.form.get("queue", ALL_QUEUES))


def _spoken(name: str) -> str:
    return "all queues" if name == ALL_QUEUES else line(name)


CHANGES: dict[str, Callable[[Visit], Response]] = {
    **{change.verb.replace(" ", "-"): partial(_change_jobs, change) for change in JOB_CHANGES},
    "send": lambda visit: once(visit, partial(send, visit)),
    "run": lambda visit: once(visit, partial(_run_schedule, visit)),
    "confirm": confirmed,
    "pause": lambda visit: once(visit, partial(_pause, visit)),
    "resume": lambda visit: once(visit, partial(_resume, visit)),
}
