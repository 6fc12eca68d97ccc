"""Whose turn it is, among the tenants of one queue that have jobs.

Tenants wait in two lines: those that have just been woken, and those that have had a turn and want
another. The lines are served alternately, so a new job does not wait for every backlog's turn.
"""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

from sqla_queue.handling.job import ClaimedJob
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.held_jobs import RETRY_LOCKED_AFTER
from sqla_queue.worker.tenants.tenant import Tenant

_LONG_LINE = 30
_LONGEST_TURN = 0.1
_TENANTS_PER_CLAIM = 4
"""A turn has one claim, and one more for each so many tenants in line.

The server keeps plans for only so many tenants. Where more are busy, each turn starts by planning
its statements again, and has to be long enough to be worth that.
"""


class Rota:
    """It belongs to the claimer's thread. Others add tenants, hint them and read `attended`."""

    def __init__(self, definition: QueueDefinition, make: Callable[..., Tenant]) -> None:
        self.definition = definition
        self.tenants: dict[str, Tenant] = {}
        """The roster replaces this and never changes it, so any thread may go through it."""
        self.attended: dict[Tenant, float] = {}
        """The tenants that hold jobs or have something left to write, each with since when."""
        self.current: Tenant | None = None
        """The tenant whose turn it is."""
        self.scouted_from = -math.inf
        """Every tenant has been polled since this time."""
        self.unsettled: set[Tenant] = set()
        """For a burst, the tenants in which the scout last saw signs of more jobs."""
        self.ask_scout: Callable[[], None] = lambda: None
        self._make = make
        self._hinted: deque[Tenant] = deque()
        self._woken: deque[Tenant] = deque()
        self._waiting: deque[Tenant] = deque()
        self._in_line: set[Tenant] = set()
        self._is_for_woken = False
        self._alarms: list[tuple[float, int, Tenant]] = []
        self._alarm_of: dict[Tenant, float] = {}
        self._numbers = count()
        self._claims_left, self._turn_ends_at = 0, 0.0

    @property
    def claimant(self) -> Tenant:
        assert self.current
        return self.current

    def has_attended_for(self, tenant: Any) -> float:
        return time.monotonic() - self.attended.get(tenant, math.inf)

    def new_tenant(self, schema: str) -> Tenant:
        return self._make(self.definition.in_schema(schema), on_hint=self._hinted.append)

    def turn(self, slots: int) -> list[ClaimedJob]:
        """Write the outcomes that wait, and let one tenant claim for up to `slots` slots."""
        now = time.monotonic()
        self._line_up(now)
        current = self._choose(now) if slots else None
        for tenant in list(self.attended):
            if tenant is not current:
                self._turn_of(tenant, 0)
        if current is None:
            return []
        self.attended.setdefault(current, now)
        if jobs := self._turn_of(current, slots):
            self._turn_ends_at = min(self._turn_ends_at, time.monotonic() + _LONGEST_TURN)
        self._claims_left -= 1
        return jobs

    def pause(self, slots: int) -> float:
        if self._hinted or (slots and (self.current or self._in_line)):
            return 0.0
        is_unwritten = any(each.held.has_unwritten for each in self.attended)
        longest = RETRY_LOCKED_AFTER if is_unwritten else 1.0
        return min(longest, self._alarms[0][0] - time.monotonic()) if self._alarms else longest

    @property
    def is_drained(self) -> bool:
        if self._hinted or self._in_line or self.current:
            return False
        if any(each.held for each in self.attended if each.is_served):
            return False
        return all(each.is_drained for each in self._unsettled())

    def expects_more(self, since: float) -> bool:
        """Whether a burst worker should stay. See `Consumer.expects_more()`."""
        for tenant in self._unsettled():
            with tenant.containing_errors():
                if not tenant.expects_more(since):
                    self.unsettled.discard(tenant)
        # The last job may have enqueued one for another tenant.
        if self.scouted_from < time.monotonic() - since:
            self.ask_scout()
            return True
        is_any_away = any(each.is_briefly_away for each in self.tenants.values())
        return bool(self._unsettled() or self._hinted or is_any_away)

    def _unsettled(self) -> list[Tenant]:
        return [each for each in list(self.unsettled) if _may_claim(each)]

    def _line_up(self, now: float) -> None:
        while self._hinted:
            tenant = self._hinted.popleft()
            is_woken, tenant.has_news = tenant.has_news or tenant not in self.attended, False
            self._place(tenant, now, self._woken if is_woken else self._waiting)
        while self._alarms and self._alarms[0][0] <= now:
            at, _, tenant = heapq.heappop(self._alarms)
            if self._alarm_of.get(tenant) == at:
                del self._alarm_of[tenant]
                self._place(tenant, now, self._waiting)

    def _place(self, tenant: Tenant, now: float, line: deque[Tenant]) -> None:
        """Put it in line if it wants a turn, or else set an alarm for when it will."""
        if tenant.needs_attention and tenant.is_served:  # it may be back from being set aside
            self.attended.setdefault(tenant, now)
        if tenant is self.current or tenant in self._in_line or not _may_claim(tenant):
            return
        # The scout will have asked before such a line has moved up, and at far less cost.
        if tenant.is_idle and line is self._waiting and len(self._in_line) > _LONG_LINE:
            return
        if not tenant.is_idle or (at := tenant.survey_at) <= now:
            line.append(tenant)
            self._in_line.add(tenant)
        elif at < self._alarm_of.get(tenant, math.inf):
            self._alarm_of[tenant] = at
            heapq.heappush(self._alarms, (at, next(self._numbers), tenant))

    def _choose(self, now: float) -> Tenant | None:
        if last := self.current:
            is_over = self._claims_left <= 0 or now > self._turn_ends_at
            if _may_claim(last) and not (is_over or last.is_idle):
                return last
            self.current = None
            self._place(last, now, self._waiting)
        while self._in_line:
            self._is_for_woken = not (self._is_for_woken and self._waiting) and bool(self._woken)
            tenant = (self._woken if self._is_for_woken else self._waiting).popleft()
            self._in_line.remove(tenant)
            if _may_claim(tenant):
                self.current, self._turn_ends_at = tenant, math.inf
                self._claims_left = 1 + len(self._in_line) // _TENANTS_PER_CLAIM
                return tenant
        return None

    def _turn_of(self, tenant: Tenant, slots: int) -> list[ClaimedJob]:
        jobs: list[ClaimedJob] = []
        if tenant.is_served:
            with tenant.containing_errors():
                if len(self._in_line) > _LONG_LINE:
                    tenant.spare_plans()
                jobs = tenant.turn(slots)
        # Nothing can be written to a schema that is gone. If it comes back, so does the tenant.
        is_lost = tenant.is_unfit or (tenant.is_leaving and not tenant.is_served)
        if is_lost or not tenant.needs_attention:
            del self.attended[tenant]
        return jobs


def _may_claim(tenant: Tenant) -> bool:
    return tenant.is_served and not tenant.is_leaving
