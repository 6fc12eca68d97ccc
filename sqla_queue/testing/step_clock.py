"""What `drain()` does for steps: moving their clock, and reading them after each run."""

from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, update

from sqla_queue.db.citus import as_subquery
from sqla_queue.queries import steps
from sqla_queue.queries.records import JobRecord
from sqla_queue.queries.steps import StepRecord
from sqla_queue.schema.columns import JobColumns


class StepClock:
    def __init__(self, c: JobColumns) -> None:
        self._columns = c
        self._known: dict[int, dict[tuple[str, int, bool], StepRecord]] = {}

    def let_pass(self, connection: Connection, passed: ColumnElement[Any]) -> None:
        """The database's clock cannot be set, so the times that waits go by move the other way."""
        c = self._columns
        step, message = c.steps.c, c.messages.c
        earlier = update(c.steps).values(
            started_at=as_subquery(step.started_at - passed),
            wake_at=as_subquery(step.wake_at - passed),
        )
        connection.execute(earlier.where(step.finished_at.is_(None)))
        connection.execute(update(c.messages).values(sent_at=as_subquery(message.sent_at - passed)))

    def with_steps(self, connection: Connection, job: JobRecord) -> JobRecord:
        """Only what the latest run wrote is read again, as a job may run thousands of times."""
        since = job.started_at if job.id in self._known else None
        known = self._known.setdefault(job.id, {})
        for step in steps.of_jobs(connection, self._columns, [job.id], since)[job.id]:
            known[step.name, step.occurrence, step.kind == "checkpoint"] = step
        return replace(job, steps=list(known.values()))
