"""Which tenant the maintenance service turns to next.

A visit takes some dozens of statements, so with many tenants they are spaced out. Every other one
goes to the tenant that has run the most jobs since its last, as its tables need it most.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from sqla_queue.maintenance.maintainer import Maintainer
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.tenants.rota import Rota
from sqla_queue.worker.tenants.tenant import Tenant

_BUSY_EVERY, _QUIET_EVERY = 5.0, 60.0
_PAUSE_PER_TENANT, _LONGEST_PAUSE = 0.05, 5.0
_MANY_JOBS = 10_000
_SPACING = 20
"""A tenant with many jobs to its name waits no longer than this many times the last visit took."""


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


class Rounds:
    def __init__(self, rota: Rota, make: Callable[[QueueDefinition], Maintainer]) -> None:
        self._rota, self._make = rota, make
        self._records: dict[Tenant, _Record] = {}
        self._ended_at, self._cost = time.monotonic(), 0.0
        self._is_for_busiest = False

    @property
    def maintainers(self) -> list[Maintainer]:
        return [each.maintainer for each in self._records.values()]

    def step(self, visit: Callable[[Maintainer, str], bool]) -> float:
        """Visit one tenant at most. `visit` returns whether it has more to do there."""
        known, tenants = self._records, self._rota.tenants.values()
        self._records = {t: known.get(t) or _Record(t, self._make(t.definition)) for t in tenants}
        now, pause = time.monotonic(), min(_PAUSE_PER_TENANT * len(tenants), _LONGEST_PAUSE)
        due = [r for r in self._records.values() if r.tenant.is_served and r.due_at <= now]
        if not due:
            return 1.0
        busiest = max(due, key=lambda each: (each.jobs, each.has_more))
        if busiest.jobs >= _MANY_JOBS or busiest.has_more:
            pause = min(pause, _SPACING * self._cost)
        if now < self._ended_at + pause:
            return min(1.0, self._ended_at + pause - now)
        self._is_for_busiest = bool(busiest.jobs or busiest.has_more) and not self._is_for_busiest
        record = busiest if self._is_for_busiest else min(due, key=lambda each: each.visited_at)
        record.visited_at, record.jobs_then = now, record.tenant.jobs_ended
        record.has_more = False
        with record.tenant.containing_errors():
            record.has_more = visit(record.maintainer, record.tenant.schema)
        self._ended_at = time.monotonic()
        self._cost = self._ended_at - now
        return 0.0
