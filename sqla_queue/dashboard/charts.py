"""The overview's three bar charts.

Their geometry is in percentages, so that they fit any width without scaling their text.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from sqla_queue.errors import ArgumentError
from sqla_queue.monitoring.formatting import compact, format_duration
from sqla_queue.queries.activity import Activity
from sqla_queue.queries.parsing import duration_from_text

_THINNEST_BAR = 1.0  # one failure among thousands must still show
_BAR_SHARE = 0.72

PERIODS = {"5m": 300, "1h": 3600, "24h": 86_400, "7d": 604_800}
_SHORTEST, _LONGEST = 60, 366 * 86_400


@dataclass(frozen=True)
class Unit:
    spell: Callable[[float], str]
    sizes: Sequence[float]
    """The sizes of its multiples. An axis counts in the largest that fits, for round labels."""


JOBS = Unit(compact, [1])
SECONDS = Unit(format_duration, [0.001, 1, 60, 3600, 86_400])


@dataclass(frozen=True)
class Bar:
    left: float
    height: float
    readout: str


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    slot: float
    """The width that each bar has to itself."""
    width: float
    levels: list[tuple[float, str]]
    """The grid lines: how far down, and their labels."""


def bar_chart(points: Sequence[tuple[datetime, float | None]], unit: Unit) -> Chart:
    """One bar for each point. A value of `None` is unknown, which is not the same as zero."""
    step = _round_step(max((value or 0 for _, value in points), default=0) / 2, unit)
    slot = 100 / max(len(points), 1)
    bars = [
        Bar(
            left=round(index * slot, 3),
            height=round(max(50 * value / step, _THINNEST_BAR), 2) if value else 0,
            readout=f"{at.astimezone(UTC):%a %H:%M:%S} UTC: "
            + ("no data" if value is None else unit.spell(value)),
        )
        for index, (at, value) in enumerate(points)
    ]
    levels = [(0.0, unit.spell(2 * step)), (50.0, unit.spell(step)), (100.0, "0")]
    return Chart(bars, round(slot, 3), round(slot * _BAR_SHARE, 3), levels)


def _round_step(least: float, unit: Unit) -> float:
    size = max((size for size in unit.sizes if size <= least), default=unit.sizes[0])
    power = 10.0 ** math.floor(math.log10(max(least / size, 1)))
    return next(step for lead in (1, 2, 3, 5, 10) if (step := lead * power * size) >= least)


@dataclass(frozen=True)
class Trend:
    title: str
    headline: str
    caption: str
    tone: str
    chart: Chart


def period_of(typed: str) -> float:
    period = duration_from_text(typed) if typed.strip() else PERIODS["1h"]
    if not _SHORTEST <= period <= _LONGEST:
        raise ArgumentError("The charts cover between a minute and a year")
    return period


def read_activity(typed: str, activity_over: Callable[[float], Activity]) -> tuple[float, Activity]:
    """Read the activity over the period that was typed, and return both.

    The default is an hour, or five minutes if nothing happened before those.
    """
    period = period_of(typed)
    activity, brief = activity_over(period), PERIODS["5m"]
    if not typed.strip() and not activity.is_estimate:
        earlier = activity.buckets[: -round(brief / activity.step)]
        if not any(each.done or each.failed for each in earlier):
            return brief, activity_over(brief)
    return period, activity


def trends(activity: Activity) -> list[Trend]:
    buckets = activity.buckets
    step = {1: "second", 60: "minute"}.get(round(activity.step)) or format_duration(activity.step)
    about = "~" if activity.is_estimate else ""
    done, failed = activity.total("done"), activity.total("failed")
    wait = activity.mean("mean_wait")
    return [
        Trend(
            "Throughput",
            f"{about}{compact(done)} done",
            f"jobs done per {step}",
            "green",
            bar_chart([(each.start, each.done) for each in buckets], JOBS),
        ),
        Trend(
            "Wait time",
            "no data" if wait is None else f"{about}{format_duration(wait)} mean",
            "from due to started",
            "blue",
            bar_chart([(each.start, each.mean_wait) for each in buckets], SECONDS),
        ),
        Trend(
            "Failures",
            f"{about}{compact(failed)} failed",
            f"failed attempts per {step}",
            "red",
            bar_chart([(each.start, each.failed) for each in buckets], JOBS),
        ),
    ]
