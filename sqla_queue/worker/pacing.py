"""When a worker next surveys a queue for lanes. No I/O.

Claims go on from where the last one stopped. Only a survey finds new lanes, late commits and
retries. Its cost grows with the number of lanes, so surveys are spaced in proportion to it.
"""

import math
import random
import time

FIRST_POLL = 0.05
LAST_POLL = 5.0

_BUSY_SPACING = 40
_HINTED_SPACING = 3
_LONGEST_WHILE_BUSY = 0.7
_STREAM_GAP = 0.02
"""Jobs that turn up less than this many seconds apart are a stream. Its producer may be holding
notifications back (see `jobs/notify.py`), so the worker polls quickly for as long again."""
_STREAM_POLLS = 50
"""How many times more often than at `FIRST_POLL` it then polls."""


class Pacing:
    def __init__(self) -> None:
        self._surveyed_at = -math.inf
        self._cost = 0.0
        self._poll = FIRST_POLL
        self._poll_at = -math.inf
        self._deadline = math.inf
        self._found_at = self._stream_until = -math.inf
        """When the latest survey ended that a claim has followed, and when a stream is over."""
        self.is_hinted = True

    def hint(self) -> None:
        """Ask for an early survey, because something such as a NOTIFY suggests new jobs."""
        self.is_hinted = True

    def expect(self, at: float) -> None:
        """Ask for a survey at this monotonic time, when a job comes due or a limit reopens."""
        self._deadline = min(self._deadline, at)

    def starting(self) -> None:
        if self.is_hinted:
            self._poll = FIRST_POLL
        self.is_hinted, self._deadline = False, math.inf

    def surveyed(self, seconds: float) -> None:
        # One slow survey usually means a busy machine, so the estimate at most about doubles.
        self._cost = min(seconds, 2 * self._cost + 0.0005)
        self._surveyed_at = time.monotonic()
        if self._surveyed_at < self._stream_until:
            self._poll_at = self._surveyed_at + FIRST_POLL / _STREAM_POLLS
            return
        self._poll_at = self._surveyed_at + self._poll * random.uniform(0.8, 1)
        self._poll = min(2 * self._poll, LAST_POLL)

    def next_survey(self, *, has_lanes: bool) -> float:
        soonest = self._surveyed_at + _HINTED_SPACING * self._cost
        if has_lanes:
            spacing = min(max(_BUSY_SPACING * self._cost, FIRST_POLL), _LONGEST_WHILE_BUSY)
            routine = self._surveyed_at + spacing
        else:
            routine = self._poll_at
        if self.is_hinted:
            return soonest if has_lanes else self._surveyed_at + self._cost
        return max(soonest, min(routine, self._deadline))

    def claimed(self) -> None:
        self._poll = FIRST_POLL
        self._poll_at = min(self._poll_at, self._surveyed_at + FIRST_POLL)
        if 0 < self._surveyed_at - self._found_at < _STREAM_GAP:
            self._stream_until = self._surveyed_at + _STREAM_GAP
        self._found_at = self._surveyed_at
