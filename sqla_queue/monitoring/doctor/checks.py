"""Running the checks, each of which may fail by itself."""

from collections.abc import Callable

from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.catalog import limit_waits
from sqla_queue.db.sessions import SessionFunction, connection_for
from sqla_queue.db.settings import configure
from sqla_queue.db.transactions import in_transaction
from sqla_queue.errors import SchemaError
from sqla_queue.monitoring.doctor import (
    backlog,
    citus,
    history,
    locks,
    refusals,
    schema,
    signs,
    stuck,
    vacuum,
)
from sqla_queue.monitoring.doctor.examination import Examination, Thresholds
from sqla_queue.monitoring.doctor.results import Diagnosis, Severity
from sqla_queue.monitoring.formatting import describe_error
from sqla_queue.schema import columns_of

_TIMEOUT = 2.0
_CHECKS: dict[str, Callable[[Examination], None]] = {
    "the schema": schema.drift,
    "Citus": citus.cluster,
    "locks": locks.table_locks,
    "dead tuples": signs.dead_tuples,
    "WAL": signs.wal,
    "connections": signs.connections,
    "consumer groups": signs.consumer_groups,
    "what holds vacuum back": vacuum.horizon,
    "autovacuum": vacuum.autovacuum,
    "bloat": vacuum.bloated,
    "workers": stuck.workers,
    "refused jobs": refusals.refused_jobs,
    "stuck jobs": stuck.jobs,
    "waiting jobs": backlog.waiting,
    "tasks": backlog.unknown_tasks,
    "leases": backlog.lapsed_leases,
    "endless leases": stuck.endless_leases,
    "schedules": stuck.overdue_schedules,
    "history": history.partitioning,
    "the claim's plan": schema.claim_plan,
}


@SessionFunction
def diagnose(session: Session, queue: BaseQueue, thresholds: Thresholds | None = None) -> Diagnosis:
    """Examine a queue, at a cost that doesn't grow with its tables. Nothing is written."""
    connection = connection_for(session, columns_of(queue.model))
    exam = Examination(connection, queue, thresholds or Thresholds())
    with in_transaction(connection):
        for subject, check in _CHECKS.items():
            # Each check runs in a savepoint. Rolling that back releases the check's locks, undoes
            # its settings, and keeps its errors from aborting the caller's transaction.
            savepoint = connection.begin_nested()
            try:
                limit_waits(connection, _TIMEOUT)
                configure(connection, {"jit": "off"}, local=True)
                check(exam)
            except (DBAPIError, SchemaError) as error:
                if connection.invalidated:
                    raise
                exam.cannot_see(f"Could not check {subject}. {describe_error(error)}")
            finally:
                savepoint.rollback()
    signs.advise(exam)
    exam.diagnosis.findings.sort(key=lambda finding: finding.severity != Severity.CRITICAL)
    return exam.diagnosis
