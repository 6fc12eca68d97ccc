"""How far back to read an index that is ordered by time. No I/O.

While an old snapshot is open, vacuum cannot remove the index entries of finished jobs, and a scan
from the start of the index passes them all. So a scan usually resumes where the last one ended.
The few rows that appear behind that point are found by scans that look further back. Each depth is
spaced in proportion to its cost, so they take a fixed share of the time however long the index.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqla_queue.timing import Timed

_DEPTHS = (0.02, 0.25, 2.0, 16.0, 128.0, math.inf)
_ROUTINE_SPACING = 50
_ASKED_SPACING = 4
_LEAST_GAIN = 1.25


@dataclass(eq=False, slots=True)
class Depth(Timed):
    seconds: float
    """How far before the point where the last scan ended this one starts."""
    scanned_at: float = -math.inf
    spacing: float = _ROUTINE_SPACING

    @property
    def due_at(self) -> float:
        return self.scanned_at + self.spacing * self.cost

    def before(self, moment: float) -> float:
        """Where to start, for a scan that would resume at `moment`. Both are epoch seconds."""
        # Times close to the earliest that PostgreSQL knows have no room for the subtraction.
        return moment - self.seconds if moment > 0 else -math.inf


class Lookback:
    def __init__(self) -> None:
        self._depths = [Depth(seconds) for seconds in _DEPTHS]
        self.shallowest, self.whole = self._depths[0], self._depths[-1]

    def due(self) -> Depth | None:
        """The deepest scan whose time has come."""
        now = time.monotonic()
        return next((each for each in reversed(self._depths) if each.due_at <= now), None)

    def cheapest(self) -> Depth:
        """Resuming has a cost of its own, so with few dead entries the whole scan is as cheap."""
        is_worth_it = self.whole.cost > _LEAST_GAIN * self.shallowest.cost
        return self.shallowest if is_worth_it else self.whole

    @contextmanager
    def scan(self) -> Iterator[Depth]:
        """Choose the depth for a scan that the block makes, and time it."""
        self.starting(depth := self.due() or self.cheapest())
        started = time.monotonic()
        yield depth
        depth.took(time.monotonic() - started)

    def ask(self, seconds: float) -> float:
        """Bring forward a scan that goes back this far, and return its monotonic time."""
        depth = next(each for each in self._depths if each.seconds >= seconds)
        if depth is self.shallowest:
            return -math.inf
        depth.spacing = _ASKED_SPACING
        return depth.due_at

    def starting(self, depth: Depth) -> None:
        """A scan does the work of all shallower ones. The shallowest stays due, to be timed."""
        now = time.monotonic()
        for each in self._depths[1 : self._depths.index(depth) + 1] or [depth]:
            each.scanned_at, each.spacing = now, _ROUTINE_SPACING
