"""Reading the steps of jobs as `StepRecord`s."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import msgspec
from sqlalchemy import BigInteger, Connection, Text, bindparam, cast, select

from sqla_queue.codec import raised, results
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnyRow, AnySelect
from sqla_queue.db.keys import looks_up
from sqla_queue.jobs.steps import Kind
from sqla_queue.schema.columns import JobColumns, per_model


@dataclass(frozen=True, slots=True)
class StepRecord:
    """A step, a wait or the latest checkpoint of a job."""

    name: str
    occurrence: int
    """How often its name had come up, counting from 1."""
    kind: Kind
    """The method of the context that made it."""
    status: Literal["done", "failed", "waiting"]
    started_at: datetime
    finished_at: datetime | None
    """`None` for a wait that is not over, and for a failed step that will be called again."""
    result: Any
    """As plain JSON, in which a row is its key."""
    error: str | None
    wake_at: datetime | None
    """The end of a sleep, or the timeout of a wait."""
    children: list[int]
    """The jobs that `run` or `map` has started."""
    claimed_at: datetime
    """The job's `started_at` in the run that last wrote it."""


def of_jobs(
    connection: Connection, c: JobColumns, ids: Sequence[int], since: datetime | None = None
) -> dict[int, list[StepRecord]]:
    """The steps of each job in order, or only those that its runs have written `since` a time."""
    parameters = {"jobs_id": ids, "since": since}
    return _by_job(connection.execute(_select(c, is_whole=since is None), parameters).all())


def open_of_jobs(
    connection: Connection, c: JobColumns, ids: Sequence[int]
) -> dict[int, list[StepRecord]]:
    """Only the steps that have not ended, which are few however many a job has had."""
    unfinished = _select(c, is_whole=True).where(c.steps.c.finished_at.is_(None))
    return _by_job(connection.execute(unfinished, {"jobs_id": ids}).all())


def _by_job(rows: Sequence[AnyRow]) -> dict[int, list[StepRecord]]:
    found = defaultdict(list)
    for row in rows:
        found[row[0]].append(_record(row))
    return found


@per_model
def _select(c: JobColumns, *, is_whole: bool) -> AnySelect:
    step, jobs = c.steps.c, unnest("jobs", {"id": BigInteger()})
    return (
        select(step.job_id, step.name, step.occurrence, step.kind)
        .add_columns(step.started_at, step.finished_at, step.wake_at, step.claimed_at)
        .add_columns(*(cast(each, Text) for each in (step.result, step.error, step.children)))
        .where(looks_up(step.job_id, jobs.c.id))
        .where(*() if is_whole else [step.claimed_at >= bindparam("since")])
        .order_by(step.number)
    )


def _record(row: AnyRow) -> StepRecord:
    _, name, occurrence, kind, started, finished, wake_at, claimed, result, error, children = row
    return StepRecord(
        name=name,
        occurrence=occurrence or 1,
        kind=kind,
        status="failed" if error else "done" if finished else "waiting",
        started_at=started,
        finished_at=finished,
        result=results.plain(result),
        error=error and raised.message_of(error),
        wake_at=wake_at,
        children=msgspec.json.decode(children or "[]"),
        claimed_at=claimed,
    )
