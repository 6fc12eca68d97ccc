"""Which tenant the maintenance service turns to next, and how fast it works there.

A visit takes some 150 statements, so with many tenants it pauses between its transactions. Every
other visit goes to the tenant that has run the most jobs since its last, as that needs it most.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from sqlalchemy import Connection

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.connections.translated import TranslatedConnection
from sqla_queue.maintenance.maintainer import Maintainer
from sqla_queue.worker.tenants.rota import Rota
from sqla_queue.worker.tenants.tenant import Tenant

_BUSY_EVERY, _QUIET_EVERY = 5.0, 60.0
_PAUSE_PER_TENANT, _LONGEST_PAUSE = 0.005, 0.8
_MANY_JOBS = 10_000
"""While a tenant has run this many jobs since its last visit, there are no pauses."""


@dataclass(eq=False)
class _Record:
    tenant: Tenant
    maintainer: Maintainer
    visited_at: float = -math.inf
    jobs_then: int = 0
    has_more: bool = False

    @property
    def jobs(self) -> int:
        return self.tenant.jobs_ended - self.jobs_then

    @property
    def due_at(self) -> float:
        if self.has_more:
            return self.visited_at
        return self.visited_at + (_BUSY_EVERY if self.jobs else _QUIET_EVERY)


class _Unhurried(TranslatedConnection):
    pause: Callable[[], None]

    def transaction(self) -> AbstractContextManager[Connection]:
        self.pause()
        return super().transaction()


class Rounds:
    """`sleep` returns early when the worker stops."""

    def __init__(
        self, rota: Rota, database: ServiceConnection, sleep: Callable[[float], None]
    ) -> None:
        self._rota, self._database, self._sleep = rota, database, sleep
        self._records: dict[Tenant, _Record] = {}
        self._is_for_busiest = self._is_urgent = False

    @property
    def maintainers(self) -> list[Maintainer]:
        return [each.maintainer for each in self._records.values()]

    def step(self, visit: Callable[[Maintainer, str], bool]) -> float:
        """Visit one tenant at most. `visit` returns whether it has more to do there."""
        known, tenants = self._records, self._rota.tenants.values()
        self._records = {each: known.get(each) or self._record(each) for each in tenants}
        now = time.monotonic()
        due = [r for r in self._records.values() if r.tenant.is_served and r.due_at <= now]
        if not due:
            return 1.0
        busiest = max(due, key=lambda each: (each.jobs, each.has_more))
        self._is_for_busiest = bool(busiest.jobs or busiest.has_more) and not self._is_for_busiest
        record = busiest if self._is_for_busiest else min(due, key=lambda each: each.visited_at)
        self._is_urgent = record.jobs >= _MANY_JOBS or record.has_more
        record.visited_at, record.jobs_then, record.has_more = now, record.tenant.jobs_ended, False
        with record.tenant.containing_errors():
            record.has_more = visit(record.maintainer, record.tenant.schema)
        return 0.1 if self._is_urgent else 0.0

    def _record(self, tenant: Tenant) -> _Record:
        definition = tenant.definition
        assert definition.tenancy
        database = _Unhurried(self._database, definition.tenancy, tenant.schema)
        database.pause = self._pause
        return _Record(tenant, Maintainer(definition.binds.engine, database, definition.columns))

    def _pause(self) -> None:
        records = self._records.values()
        if not (self._is_urgent or any(each.jobs >= _MANY_JOBS for each in records)):
            self._sleep(min(_PAUSE_PER_TENANT * len(records), _LONGEST_PAUSE))
