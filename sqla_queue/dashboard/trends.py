"""The overview's three charts."""

from collections.abc import Callable
from dataclasses import dataclass

from sqla_queue.dashboard.charts import JOBS, SECONDS, Chart, bar_chart
from sqla_queue.errors import ArgumentError
from sqla_queue.monitoring.formatting import compact, format_duration
from sqla_queue.operations.reading.activity import Activity
from sqla_queue.operations.reading.parsing import duration_from_text

PERIODS = {"5m": 300, "1h": 3600, "24h": 86_400, "7d": 604_800}
_SHORTEST, _LONGEST = 60, 366 * 86_400


@dataclass(frozen=True)
class Trend:
    title: str
    headline: str
    caption: str
    tone: str
    chart: Chart


def read(typed: str, activity_over: Callable[[float], Activity]) -> tuple[float, Activity]:
    """The period that was asked for. Or else an hour, unless all of it happened just now."""
    period = duration_from_text(typed) if typed.strip() else PERIODS["1h"]
    if not _SHORTEST <= period <= _LONGEST:
        raise ArgumentError("The charts cover between a minute and a year")
    activity, brief = activity_over(period), PERIODS["5m"]
    if not typed.strip() and not activity.is_estimate:
        earlier = activity.buckets[: -round(brief / activity.step)]
        if not any(each.done or each.failed for each in earlier):
            return brief, activity_over(brief)
    return period, activity


def of(activity: Activity) -> list[Trend]:
    buckets = activity.buckets
    step = {1: "second", 60: "minute"}.get(round(activity.step)) or format_duration(activity.step)
    about = "~" if activity.is_estimate else ""
    done, failed = sum(each.done for each in buckets), sum(each.failed for each in buckets)
    waited = sum(each.done * (each.mean_wait or 0) for each in buckets)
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
            f"{about}{format_duration(waited / done)} mean" if done else "no data",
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
