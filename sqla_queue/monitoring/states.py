"""The states of jobs, workers and schedules.

The command line and the dashboard both take their words from here, so that they say the same.
"""

from collections import Counter
from datetime import datetime
from itertools import takewhile
from typing import Literal, NamedTuple

from sqla_queue import JobRecord, ScheduleRecord, Status, WorkerRecord
from sqla_queue.monitoring.formatting import first_line, format_duration
from sqla_queue.queries.filters import DUE, SCHEDULED
from sqla_queue.schedules.timing import CATCH_UP


class Badge(NamedTuple):
    text: str
    tone: Literal["green", "amber", "red", "grey"]


NO_WORKER_YET = Badge("no worker yet", "amber")
_OUTCOMES = {
    Status.DONE: Badge("succeeded", "green"),
    Status.CANCELLED: Badge("cancelled", "amber"),
    None: Badge("unknown", "grey"),
}


def job_state(job: JobRecord, now: datetime) -> str:
    """The job's status, except that a pending job is either due or scheduled."""
    if job.status == Status.PENDING:
        return SCHEDULED if job.run_at and job.run_at > now else DUE
    return job.status


def job_time(job: JobRecord) -> datetime | None:
    """When the job finished, started or comes due, whichever goes with its status."""
    if job.status.is_final:
        return job.finished_at
    return job.started_at if job.status == Status.PROCESSING else job.run_at


def worker_badge(worker: WorkerRecord) -> Badge:
    if not worker.is_alive:
        return Badge("silent", "red")
    return Badge("unhealthy", "amber") if worker.problems else Badge("alive", "green")


def schedule_badge(schedule: ScheduleRecord, now: datetime) -> Badge:
    """Green only if the latest run that has ended is done, and none is late or has failed since."""
    if schedule.last_error:
        return Badge("refused", "red")
    if schedule.is_overdue:
        return Badge("overdue", "red")
    under_way = list(takewhile(lambda run: run.status and not run.status.is_final, schedule.runs))
    ended = schedule.runs[len(under_way) :]
    if ended and ended[0].status == Status.DEAD:
        return Badge("failing", "red")
    if any(run.last_error for run in under_way):
        return Badge("retrying", "amber")
    if any(not run.started_at and run.run_at and now - run.run_at > CATCH_UP for run in under_way):
        return Badge("not started", "amber")
    if ended:
        return _OUTCOMES[ended[0].status]
    if under_way:
        return Badge("under way", "grey")
    return (
        Badge("no runs yet", "grey") if schedule.is_stored or schedule.checked_at else NO_WORKER_YET
    )


def schedule_problem(schedule: ScheduleRecord) -> str | None:
    """Why its tick is refused, or else why it has failed since it last succeeded."""
    since = takewhile(lambda run: run.status != Status.DONE, schedule.runs)
    error = schedule.last_error or next((run.last_error for run in since if run.last_error), None)
    return error and first_line(error)


def schedule_outcomes(schedule: ScheduleRecord) -> str:
    """As in `2 dead, 8 done`."""
    tally = Counter(run.status or "no longer kept" for run in schedule.runs)
    return ", ".join(f"{runs} {status}" for status, runs in tally.items())


def schedule_timing(schedule: ScheduleRecord) -> str:
    if schedule.every is None:
        return f"{schedule.cron} {schedule.timezone}"
    return f"every {format_duration(schedule.every)}"


def last_run(schedule: ScheduleRecord) -> datetime | None:
    """When a job of the schedule last started. A tick that no worker has taken is no run."""
    return next((run.started_at for run in schedule.runs if run.started_at), None)
