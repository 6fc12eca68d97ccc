"""Noticing that a long transaction has ended, as it may have enqueued jobs. No I/O.

A job's due time is that of its INSERT. If the commit comes much later, the job appears far behind
the point from which surveys resume.
"""

import math

from sqlalchemy import ColumnElement, Text, literal_column

# A snapshot lists the open transactions below its xmax. All that are above it are open too, and
# age() counts those.
OPEN_TRANSACTIONS: ColumnElement[str] = literal_column(
    "(SELECT concat(pg_current_snapshot(), ':', "
    "age(CAST(pg_snapshot_xmax(pg_current_snapshot()) AS xid))))",
    Text,
)
_MOST_NEW = 1_000


class LateCommits:
    """Follows the server's writing transactions from one survey to the next."""

    def __init__(self) -> None:
        self._began_after: dict[int, float] = {}
        self._seen_at = -math.inf

    def longest_ended(self, open_transactions: str, now: float) -> float | None:
        """Return how long ago the oldest began, of those that have ended since the last call."""
        _, xmax, listed, above = open_transactions.split(":")
        ids = list(range(int(xmax), int(xmax) + min(int(above), _MOST_NEW)))
        ids += map(int, filter(None, listed.split(",")))
        ended = self._began_after
        self._began_after = {each: ended.pop(each, self._seen_at) for each in ids}
        self._seen_at = now
        return now - min(ended.values()) if ended else None
