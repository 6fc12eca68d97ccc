"""Where a survey resumes in each lane. No I/O.

A lane's mark is the due time of its first job at the last survey, or the time of that survey if it
had none. The lanes that were last in use are looked up at their marks. The index between them is
searched for new lanes.
"""

import math
from collections.abc import Mapping
from typing import Any

from sqla_queue.worker.lookback import Depth

_MOST_LANES = 1_000
_LEAST_ID, _GREATEST_ID = -(2**63), 2**63 - 1


class Marks:
    def __init__(self) -> None:
        self._marks: dict[int, float] = {}
        self._surveyed_at = -math.inf
        self._known: dict[int, None] = {}
        """The lanes whose marks have moved, the latest last."""

    def replace(self, marks: dict[int, float], now: float) -> None:
        for lane, mark in marks.items():
            if mark != self._marks.get(lane):
                self._know(lane)
        self._marks, self._surveyed_at = marks, now

    def lower(self, marks: Mapping[int, float]) -> None:
        """Take in what a deeper survey has found."""
        for lane, mark in marks.items():
            if mark < self._mark(lane):
                self._marks[lane] = mark
                self._know(lane)

    def parameters(self, depth: Depth) -> dict[str, Any]:
        """The parameters of `lanes.heads_from_marks()`."""
        known = [] if depth.seconds == math.inf else sorted(self._known)
        others = (mark for lane, mark in self._marks.items() if lane not in self._known)
        edges = zip([_LEAST_ID - 1, *known], [*known, _GREATEST_ID + 1], strict=True)
        gaps = [(low + 1, high - 1) for low, high in edges if high - low > 1]
        return {
            "marks_lane_id": known,
            "marks_due": [depth.before(self._mark(lane)) for lane in known],
            "gaps_low": [low for low, _ in gaps],
            "gaps_high": [high for _, high in gaps],
            "gaps_due": depth.before(min(others, default=self._surveyed_at)),
        }

    def _mark(self, lane: int) -> float:
        return self._marks.get(lane, self._surveyed_at)

    def _know(self, lane: int) -> None:
        self._known.pop(lane, None)
        self._known[lane] = None
        if len(self._known) > _MOST_LANES:
            del self._known[next(iter(self._known))]
