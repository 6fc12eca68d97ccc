"""What the checks share: the connection, the thresholds, and readings that several need."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy import Connection

from sqla_queue.base_queue import BaseQueue
from sqla_queue.db import catalog
from sqla_queue.jobs import presence
from sqla_queue.maintenance import samples, server_stats
from sqla_queue.monitoring.doctor.results import Diagnosis, Finding, Reading, Severity
from sqla_queue.monitoring.tenants import label_of
from sqla_queue.schema import columns_of

TREND_WINDOW = 300


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Where a reading becomes a finding. Times are seconds, and sizes bytes."""

    dead_tuples: int = 100_000
    wal_rate: float = 16 * 2**20
    wal_overflow: float = 2
    """As a multiple of `max_wal_size`."""
    connection_share: float = 0.8
    groups_per_topic: int = 5
    max_snapshot_age: float = 60
    max_wait: float = 300
    max_stall: float = 30
    """How long a due job may lie with no worker, or beside a free slot."""


class Examination:
    def __init__(self, connection: Connection, queue: BaseQueue, thresholds: Thresholds) -> None:
        self.connection = connection
        self.definition = queue._definition
        self.columns = columns_of(queue.model)
        self.thresholds = thresholds
        self.diagnosis = Diagnosis(label_of(queue))

    @cached_property
    def table(self) -> catalog.Relation:
        return catalog.locate(self.connection, self.columns.table)

    @cached_property
    def tuples(self) -> server_stats.Tuples:
        return server_stats.tuples(self.connection, self.columns)

    @cached_property
    def workers(self) -> list[presence.WorkerRecord]:
        return [each for each in presence.workers(self.connection, self.columns) if each.is_alive]

    @cached_property
    def earlier(self) -> list[samples.Sample]:
        """The samples of the server's counters that workers and `maintain` have recorded."""
        return samples.recorded(self.connection, self.columns)

    @cached_property
    def present(self) -> samples.Sample:
        return samples.take(self.connection, self.columns)

    @cached_property
    def baseline(self) -> samples.Sample | None:
        """The sample that trends start from: the last before `TREND_WINDOW`, or else the first."""
        now = self.present
        # The server's counters restart after a crash or a reset, which spoils earlier samples.
        usable = [
            each
            for each in self.earlier
            if each.at < now.at and each.died <= now.died
            if now.wal_position is None or (each.wal_position or 0) <= now.wal_position
        ]
        before = [each for each in usable if each.at <= now.at - TREND_WINDOW]
        return before[-1] if before else next(iter(usable), None)

    def add_reading(
        self,
        name: str,
        title: str,
        summary: str,
        values: Mapping[str, float | str | None],
        is_sign: bool | None = None,
    ) -> None:
        self.diagnosis.readings.append(Reading(name, title, summary, dict(values), is_sign))

    def add_finding(self, code: str, summary: str, remedy: str, *, critical: bool = False) -> None:
        severity = Severity.CRITICAL if critical else Severity.WARNING
        self.diagnosis.findings.append(Finding(code, severity, summary, remedy))

    def cannot_see(self, what: str) -> None:
        self.diagnosis.unseen.append(what)
