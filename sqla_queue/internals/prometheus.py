"""The private names of prometheus-client."""

from bisect import bisect_left, bisect_right
from typing import Any


def observe_all(histogram: Any, amounts: list[float]) -> None:
    """Like `observe()` for each amount, but with one write to each bucket. It sorts the list."""
    amounts.sort()
    histogram._sum.inc(sum(amounts))
    bounds, start = histogram._upper_bounds, 0
    while start < len(amounts):
        bucket = bisect_left(bounds, amounts[start])
        end = bisect_right(amounts, bounds[bucket], start)
        histogram._buckets[bucket].inc(end - start)
        start = end
