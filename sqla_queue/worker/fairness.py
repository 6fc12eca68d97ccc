"""Which lanes a worker claims from next, and how much from each. No I/O."""

import math
from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, groupby, takewhile
from operator import attrgetter

from sqla_queue.handling.handler import Handler
from sqla_queue.schema.columns import Key

_OLDEST = 0.0
_order = attrgetter("rank", "turn", "due")


@dataclass(eq=False, slots=True)
class Lane:
    id: int
    queue: str
    priority: int
    due: float
    key: Key
    """With `due`, the position in the claim index from which the next claim reads."""
    handler: Handler
    """The handler of the lane's first job. A task with a limit or batches shares no lane."""
    limit_key: str | None
    """The value that the handler's limit is counted by."""
    label: str | None
    """`Labelling.source()` of the jobs to claim. See `jobs/relabelling.py` for the others."""
    rank: float = 0
    """The lowest is next: the priority with its aging, negated."""
    turn: int = 0
    """When the lane last gave a job, as a count. Among lanes of equal rank, the lowest is next."""
    take: int = 0
    """The most jobs that the next claim may take. `Lanes.plan()` sets it and `cap()` lowers it."""

    @property
    def batching(self) -> Handler | None:
        return self.handler if self.handler.batch_size else None

    def cap(self, room: int) -> None:
        """Have the planned claim take no more jobs than the task's limit has room for."""
        self.take = min(self.take, max(0, room))


class Lanes:
    """The lanes with due jobs: highest priority first, and equals in turn."""

    def __init__(self, aging: float | None) -> None:
        self._aging = aging
        self._lanes: list[Lane] = []
        self._turns = count(1)
        self._last_turn: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def replace(self, lanes: Iterable[Lane], now: float) -> None:
        self._lanes = list(lanes)
        ranks = self._ranks(now)
        for lane in self._lanes:
            lane.rank = -ranks[lane.priority]
            lane.turn = self._last_turn.get(lane.id, 0)
        self._last_turn = {lane.id: lane.turn for lane in self._lanes}
        self._lanes.sort(key=_order)

    def plan(self, slots: int) -> tuple[list[Lane], int]:
        """Choose the lanes for one claim and set each `take`. Also return the claim's limit."""
        batching = self._lanes[0].batching
        limit = slots * ((batching and batching.batch_size) or 1)
        # Look at one lane more than there are slots, to see whether the last one is tied.
        window = list(takewhile(lambda lane: lane.batching is batching, self._lanes[: slots + 1]))
        chosen: list[Lane] = []
        for _, tied in groupby(window, attrgetter("rank")):
            equals = list(tied)
            # An untied lane may fill the whole claim. Lower lanes get only what it leaves.
            if len(equals) == 1:
                equals[0].take = limit
                chosen += equals
                continue
            if not chosen:
                chosen = equals[:slots]
                share, extra = divmod(limit, len(chosen))
                for index, lane in enumerate(chosen):
                    lane.take = share + (index < extra)
            break
        return chosen, limit

    def advance(self, chosen: list[Lane], taken: list[int], limit: int) -> bool:
        """Reorder the chosen lanes by how many jobs each gave, and return whether any ran dry."""
        del self._lanes[: len(chosen)]
        has_run_dry = False
        for lane, jobs in zip(chosen, taken, strict=True):
            limit -= jobs
            if jobs:
                lane.turn = self._last_turn[lane.id] = next(self._turns)
            if jobs < lane.take and limit > 0:
                has_run_dry = True
            elif lane.take:
                # A lane whose limit had no room is dropped instead, until a survey finds it again.
                self._put_back(lane)
        return has_run_dry

    def _put_back(self, lane: Lane) -> None:
        # Among equals it goes last, which needs no search.
        if self._lanes and _order(lane) < _order(self._lanes[-1]):
            insort(self._lanes, lane, key=_order)
        else:
            self._lanes.append(lane)

    def _ranks(self, now: float) -> dict[int, float]:
        """Rank each priority, raised by how long its oldest job has waited.

        If each lane aged on its own, lanes of one priority would stop being tied and taking turns.
        """
        waited: dict[int, float] = {}
        for lane in self._lanes:
            waited[lane.priority] = max(now - max(lane.due, _OLDEST), waited.get(lane.priority, 0))
        aging = self._aging or math.inf
        return {priority: priority + seconds // aging for priority, seconds in waited.items()}
