"""What a trial returns, and the arithmetic behind it."""

import math
import time
from collections.abc import Callable, Iterable

# Figures by unit, such as {"jobs/s": 9600, "p99 ms": 4.2}. More is better when the unit ends in
# "/s", and less is better otherwise.
Metrics = dict[str, float]


class CheckFailed(Exception):
    """The work that was timed did not happen as it should have, so the figure is void."""


def check_count(what: str, found: int | None, expected: int) -> None:
    if found != expected:
        raise CheckFailed(f"expected {expected} {what}, found {found}")


def timed(action: Callable[[], object]) -> float:
    """The seconds that `action` takes."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def percentile(samples: Iterable[float], percent: float) -> float:
    """The nearest-rank percentile."""
    ordered = sorted(samples)
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]


def latencies(seconds: Iterable[float]) -> Metrics:
    """The median and the 99th percentile, in milliseconds."""
    samples = list(seconds)
    return {f"p{percent} ms": percentile(samples, percent) * 1000 for percent in (50, 99)}
