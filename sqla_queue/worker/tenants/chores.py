"""The periodic calls of all the tenants of one queue.

At their own pace these calls take some ten statements a second, nearly all to learn that there is
nothing to do. So a tenant's call keeps its pace only while the scout sees its sign. Otherwise it
rests, for longer the more tenants there are, which keeps the sum of statements the same.
"""

import heapq
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.retrying import brief
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.sqlstate import is_about_a_table
from sqla_queue.worker.definition import Paced, PeriodicCall, Sign
from sqla_queue.worker.service import logger
from sqla_queue.worker.tenants.tenant import Tenant, is_outage

_UNDER_WAY = 0.5
"""A call that asks to be made again sooner than this is in the middle of something."""
_RETRY_AFTER = 5.0
_LONGEST_STEP = 0.2


@dataclass(eq=False, slots=True)
class _Chore:
    tenant: Tenant
    paced: Paced
    database: ServiceConnection
    due_at: float = math.inf
    wanted_at: float = 0.0
    """When the call asked to be made again."""
    rests_until: float = 0.0
    signed_until: float = -math.inf
    has_rested: bool = False

    @property
    def next_at(self) -> float:
        is_needed = time.monotonic() < self.signed_until or self.paced.is_needed()
        return self.wanted_at if is_needed else max(self.wanted_at, self.rests_until)


class Chores:
    def __init__(self) -> None:
        self.tenants = 0
        """How many there are, with those that have yet to be added."""
        self._of: dict[Tenant, list[_Chore]] = {}
        self._due: list[tuple[float, int, _Chore]] = []
        self._numbers = count()

    def __contains__(self, tenant: Tenant) -> bool:
        return tenant in self._of

    def signs(self, tenant: Tenant) -> list[Sign]:
        return [each.paced.sign for each in self._of[tenant] if each.paced.sign]

    def add(
        self, tenant: Tenant, calls: Sequence[PeriodicCall], database: ServiceConnection
    ) -> None:
        """Make the calls that have to precede a tenant's first claim, and plan the others."""
        paced = (each if isinstance(each, Paced) else Paced(each) for each in calls)
        chores = [_Chore(tenant, each, database) for each in paced]
        for chore in chores:
            self._rest(chore, chore.paced.call(database) if chore.paced.is_first else None)
        self._of[tenant] = chores
        self.review(tenant)

    def remove(self, tenant: Tenant) -> None:
        for chore in self._of.pop(tenant, ()):
            chore.due_at = math.inf
        self._due = [entry for entry in self._due if entry[2].tenant is not tenant]
        heapq.heapify(self._due)

    def note(self, tenant: Tenant, signs: set[Sign]) -> None:
        """Take in which signs hold for a tenant."""
        for chore in self._of.get(tenant, ()):
            if chore.paced.sign in signs:
                chore.signed_until = math.inf
                self._plan(chore)
            elif chore.signed_until == math.inf:
                chore.signed_until = time.monotonic() + chore.paced.lingers

    def review(self, tenant: Tenant) -> None:
        for chore in self._of.get(tenant, ()):
            self._plan(chore)

    def step(self, longest: float = _LONGEST_STEP) -> float:
        """Make the calls that are due, and return the seconds until the next is."""
        began = time.monotonic()
        while self._due and self._due[0][0] <= began and time.monotonic() < began + longest:
            at, _, chore = heapq.heappop(self._due)
            if at != chore.due_at:
                continue
            chore.due_at = math.inf
            if chore.tenant.is_served:  # or else `review()` plans it when the tenant is back
                try:
                    if chore.next_at <= time.monotonic():
                        self._rest(chore, self._call(chore))
                finally:
                    self._plan(chore)
        return self._due[0][0] - time.monotonic() if self._due else math.inf

    def _call(self, chore: _Chore) -> float:
        try:
            return chore.paced.call(chore.database)
        except Exception as error:
            if is_outage(error):
                raise
            if is_about_a_table(error):
                chore.tenant.set_aside(error)
            else:
                logger.warning(
                    "A periodic call for schema %r failed and will be made again: %s",
                    *(chore.tenant.schema, brief(error)),
                    exc_info=None if isinstance(error, DBAPIError) else error,
                )
            return _RETRY_AFTER

    def _rest(self, chore: _Chore, pause: float | None) -> None:
        now, paced = time.monotonic(), chore.paced
        # The first rest is cut short at random, or all tenants would come due together for ever.
        rest = paced.rest * self.tenants * (1 if chore.has_rested else random.random())
        chore.has_rested = True
        chore.wanted_at = now + (pause or 0)
        is_under_way = pause is not None and pause < _UNDER_WAY and not paced.sign
        chore.rests_until = now if is_under_way else now + rest

    def _plan(self, chore: _Chore) -> None:
        if (at := max(chore.next_at, time.monotonic())) < chore.due_at:
            chore.due_at = at
            heapq.heappush(self._due, (at, next(self._numbers), chore))
