"""When a schedule ticks, and which ticks are owed after a gap. No I/O."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from itertools import count, takewhile
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from sqla_queue import cron_spelling
from sqla_queue.errors import DefinitionError

CATCH_UP = timedelta(minutes=1)
"""Every tick this recent is run. Of the older ones that were missed, only the last is."""

_MOST_YEARS = 50
_FIELDS = (
    "The fields are minute, hour, day of month, month and day of week, as in '0 3 * * *', with an "
    "optional field for seconds in front. For a fixed interval, use jobs.schedule(..., every=...)"
)


class Timing(ABC):
    @abstractmethod
    def _ticks(self, moment: datetime, *, reverse: bool = False) -> Iterator[datetime]:
        """The ticks from about `moment` on, in UTC. The first few may lie on its wrong side."""

    def next_after(self, moment: datetime) -> datetime:
        # In the repeated hour of autumn, a fixed time is reported at its first occurrence.
        return next(tick for tick in self._ticks(moment) if tick > moment)

    def advance(self, since: datetime, now: datetime) -> tuple[list[datetime], datetime]:
        """The ticks to enqueue now and the next one, if all up to `since` are dealt with."""
        start, owed = max(since, now - CATCH_UP), []
        for tick in self._ticks(start):
            if tick > start and tick > now:
                break
            if tick > start:
                owed.append(tick)
        if owed or start == since or self.next_after(since) > now:
            return owed, tick
        # Searching backwards goes by the wall clock, so in autumn's repeated hour it misses a tick
        # of that hour's first pass. Going forwards again finds it.
        earlier = next(each for each in self._ticks(now, reverse=True) if each <= now)
        return [max([earlier, *takewhile(now.__ge__, self._ticks(earlier))])], tick


@dataclass(slots=True)
class Interval(Timing):
    every: timedelta
    anchor: datetime
    """Any one of the ticks."""

    def _ticks(self, moment: datetime, *, reverse: bool = False) -> Iterator[datetime]:
        anchor = self.anchor.astimezone(UTC)
        for number in count((moment - anchor) // self.every, -1 if reverse else 1):
            yield anchor + number * self.every


@dataclass(frozen=True)
class Crontab(Timing):
    expression: str
    zone: ZoneInfo

    @staticmethod
    def parse(expression: str, timezone: str | ZoneInfo) -> "Crontab":
        if not isinstance(expression, str):
            raise DefinitionError(f"cron= takes a string, not {expression!r:.80}. {_FIELDS}")
        return _parse(expression, _zone(timezone))

    def _ticks(self, moment: datetime, *, reverse: bool = False) -> Iterator[datetime]:
        expression = cron_spelling.standard(self.expression)
        seconds = sorted(CronSim(expression, moment).seconds, reverse=reverse)
        # cronsim allows for the clocks changing only in five fields, so seconds are added here.
        start = moment if reverse else moment - timedelta(minutes=1)
        five_fields = " ".join(fields := expression.split()[-5:])
        has_wildcard = any(each.startswith("*") for each in fields[:2])
        search = _by_wall_clock if has_wildcard else CronSim
        for minute in search(five_fields, start.astimezone(self.zone), reverse=reverse):
            # In UTC, because Python compares times in one zone by the wall clock, which is wrong
            # when clocks go back.
            yield from (minute.astimezone(UTC) + timedelta(seconds=each) for each in seconds)


def _by_wall_clock(expression: str, start: datetime, *, reverse: bool) -> Iterator[datetime]:
    """Each instant at which the zone's clocks show a matching minute, in order.

    cronsim steps by whole hours, and so loses minutes where clocks change by half an hour. It is
    therefore given no zone.
    """

    def instants(wall: datetime) -> list[datetime]:
        return [wall.replace(tzinfo=start.tzinfo, fold=fold).astimezone(UTC) for fold in (0, 1)]

    first, second = instants(start)
    origin = start.replace(tzinfo=None) + (second - first if reverse else first - second)
    repeats: deque[datetime] = deque()
    for wall in CronSim(expression, origin, reverse=reverse):
        first, second = instants(wall)
        if first > second:  # the clocks skip this minute
            if abs(wall.year - start.year) > _MOST_YEARS:
                return
            continue
        first, second = (second, first) if reverse else (first, second)
        while repeats and (repeats[0] < first) != reverse:
            yield repeats.popleft()
        yield first
        if second != first:
            repeats.append(second)


@lru_cache(maxsize=4096)
def _parse(expression: str, zone: ZoneInfo) -> Crontab:
    spaced = " ".join(expression.split())
    crontab = Crontab(cron_spelling.ALIASES.get(spaced.lower(), spaced), zone)
    try:
        crontab.next_after(datetime.now(UTC))
    except (CronSimError, StopIteration, ValueError) as error:
        problem = str(error) or "it never comes due"
        raise DefinitionError(f"Bad cron expression {expression!r}: {problem}. {_FIELDS}") from None
    return crontab


def _zone(timezone: str | ZoneInfo) -> ZoneInfo:
    if isinstance(timezone, ZoneInfo) and timezone.key:
        return timezone
    wanted = str(timezone).strip().lower()
    if name := "UTC" if wanted == "utc" else _zone_names().get(wanted):
        return ZoneInfo(name)
    raise DefinitionError(f"Unknown time zone {timezone!r}: use a name such as 'Europe/Berlin'")


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}
