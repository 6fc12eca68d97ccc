"""The page of tasks: how often each runs, how often it fails, and how long it takes."""

from dataclasses import dataclass

from starlette.responses import Response

from sqla_queue.dashboard import charts
from sqla_queue.dashboard.rendering import render
from sqla_queue.dashboard.visit import Visit
from sqla_queue.monitoring.formatting import compact
from sqla_queue.queries.activity import Activity

_BARS = 30
_UNITS = {"s": 1, "min": 60, "h": 3600, "day": 86_400}
_MOST_TASKS = 200


@dataclass(frozen=True)
class TaskRow:
    name: str
    activity: Activity

    @property
    def done(self) -> int:
        return self.activity.total("done")

    @property
    def failed(self) -> int:
        """A sample can miss failures, while dead jobs are counted, and each has failed."""
        return max(self.activity.total("failed"), self.activity.total("dead"))

    @property
    def failed_share(self) -> float:
        return self.failed / max(self.failed + self.done, 1)

    @property
    def longest(self) -> float:
        return max((each.longest_duration or 0 for each in self.activity.buckets), default=0)

    @property
    def bars(self) -> list[tuple[float, float]]:
        """The heights of done jobs and failed attempts, in percent of the busiest bucket."""
        buckets = self.activity.buckets
        most = max((each.done + each.failed for each in buckets), default=0) or 1
        return [(round(100 * b.done / most, 1), round(100 * b.failed / most, 1)) for b in buckets]

    def rate(self, period: float) -> str:
        """Done jobs in the shortest unit of time that has one."""
        rates = {unit: self.done * seconds / period for unit, seconds in _UNITS.items()}
        unit = next((unit for unit, rate in rates.items() if rate >= 1), "day")
        return f"{compact(rates[unit])}/{unit}"


def tasks(visit: Visit) -> Response:
    period = charts.period_of(visit.query.get("period", ""))
    found = visit.queue.task_activity(visit.session, period, buckets=_BARS)
    declared = visit.source.job_queue.tasks if visit.source.job_queue else ()
    is_estimate = any(each.is_estimate for each in found.values())
    idle = dict.fromkeys(declared, Activity(period, is_estimate=is_estimate))
    rows = [TaskRow(name, activity) for name, activity in (idle | found).items()]
    rows.sort(key=lambda row: (-row.failed, -row.done, row.name))
    shown = {"tasks": rows[:_MOST_TASKS], "total": len(rows), "is_estimate": is_estimate}
    return render(visit, "tasks", **shown, period=period, periods=charts.PERIODS)
