"""Which stretches of time history should have partitions for. No I/O: times are epoch seconds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

DAY = 86_400
_WIDTHS = (60, 600, 3600, 6 * 3600, DAY, 7 * DAY, 28 * DAY)
_FEWEST_PER_PERIOD = 4
_MADE_AHEAD = 3
_FURTHEST_AHEAD = 7 * DAY


class Span(NamedTuple):
    lower: float
    upper: float

    def holds(self, moment: float) -> bool:
        return self.lower <= moment < self.upper


@dataclass(frozen=True)
class Retention:
    period: float
    """Zero if history is switched off, and infinite if it is kept for ever."""

    @property
    def width(self) -> int:
        fitting = (width for width in _WIDTHS if width * _FEWEST_PER_PERIOD <= self.period)
        return max(fitting, default=_WIDTHS[0])

    def expired_before(self, now: float) -> float:
        return max(now - self.period, 0)

    def slot(self, moment: float) -> Span:
        lower = moment // self.width * self.width
        return Span(lower, lower + self.width)

    def upcoming(self, now: float) -> list[Span]:
        """The slot for now, then those that are made ahead."""
        if not self.period:
            return []
        last = now + min(_MADE_AHEAD * self.width, _FURTHEST_AHEAD)
        starts = range(int(self.slot(now).lower), int(last) + 1, self.width)
        return [self.slot(start) for start in starts]


def gaps(wanted: Span, taken: Iterable[Span]) -> Iterator[Span]:
    """Yield the parts of `wanted` that no partition covers.

    Partitions made under another retention period have other widths, and may cover only a part.
    """
    start = wanted.lower
    for span in sorted(taken):
        if start < span.lower < wanted.upper:
            yield Span(start, span.lower)
        if span.lower < wanted.upper:
            start = max(start, span.upper)
    if start < wanted.upper:
        yield Span(start, wanted.upper)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
