"""Deciding when recurring work is due. No I/O."""

import math
import time
from dataclasses import dataclass


class Throttle:
    """Lets something happen, such as a warning, at most once in so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._allowed_at = -math.inf

    def allows(self) -> bool:
        """A true answer starts the next interval."""
        if is_allowed := (now := time.monotonic()) >= self._allowed_at:
            self._allowed_at = now + self._seconds
        return is_allowed


@dataclass(eq=False, slots=True, kw_only=True)
class Timed:
    """A recurring query that is spaced in proportion to its `cost` in seconds."""

    cost: float = 0.0
    last_cost: float = 0.0

    def took(self, seconds: float) -> None:
        # One slow query usually means a busy machine, so it takes two to raise the estimate.
        self.cost, self.last_cost = min(seconds, self.last_cost), seconds
