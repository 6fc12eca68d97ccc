"""Bounding the bytes of payload that one claim brings, and that a worker holds. No I/O.

The claim's statement enforces the bound: it takes no job after the one that reaches it. So a job
that is larger than the whole budget still runs.
"""

from collections.abc import Iterable
from operator import attrgetter

from sqla_queue.handling.job import ClaimedJob

_LARGEST_CLAIM, _SMALLEST_CLAIM = 16 * 2**20, 64 * 2**10
_QUICK, _SLOW = 0.5, 1.5
"""Seconds for a large claim. Its rows are locked, and its leases run, while its reply arrives."""
_JSONB_OVERHEAD = 8
"""The server counts the bytes of JSONB, which may be this many times those of its text."""
_payload = attrgetter("payload")


class PayloadBudget:
    """The bytes that a worker may still claim. Only the claimer's thread uses it."""

    def __init__(self, size: int) -> None:
        self._left = size
        self._per_claim = _LARGEST_CLAIM
        self._large_tasks: dict[str, int] = {}
        """The mean size of each task's jobs, where that has limited a claim."""

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    @property
    def next_claim(self) -> int:
        return min(self._left, self._per_claim)

    def fitting(self, task: str, limit: int) -> int:
        """Lower a claim's limit, or it would lock and measure far more rows than it can take."""
        size = self._large_tasks.get(task)
        return min(limit, self.next_claim // size + 1) if size else limit

    def claimed(self, task: str, jobs: list[ClaimedJob], seconds: float) -> bool:
        """Count a claim's jobs in, and return whether their size may have cut the claim short."""
        size, bound = _size_of(jobs), self.next_claim
        self._left -= size
        if not size:
            return False
        if size * _JSONB_OVERHEAD < bound:
            self._large_tasks.pop(task, None)
            return False
        self._large_tasks[task] = size // len(jobs)
        if seconds > _SLOW:
            self.slow_down()
        elif seconds < _QUICK and bound == self._per_claim:
            self._per_claim = min(2 * self._per_claim, _LARGEST_CLAIM)
        return True

    def slow_down(self) -> None:
        """Make claims smaller, as the last took too long for this link or this server."""
        self._per_claim = max(self._per_claim // 4, _SMALLEST_CLAIM)

    def ended(self, jobs: list[ClaimedJob]) -> None:
        self._left += _size_of(jobs)


def _size_of(jobs: Iterable[ClaimedJob]) -> int:
    """A queued row has no payload."""
    return sum(map(len, filter(None, map(_payload, jobs))))
