"""Alternating comparisons: the one thing that a suite asks of the harness."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import URL

from perf import database
from perf.catalogue import CATALOGUE, Entry
from perf.comparison import Comparison
from perf.environments import Environment, prepare
from perf.process import ProcessFailed, spawn
from perf.report import Report
from perf.stats import Metrics
from perf.workload import Workload
from sqla_queue.testing.postgres import scratch_database

FEWEST_JOBS = 10
TRIAL_SECONDS = 120
# A module-level function, or a `partial` of one. It is given the URL of an empty database.
Trial = Callable[[URL], Metrics]


@dataclass
class Bench:
    server: URL
    report: Report
    runs: int
    scale: float
    fixed_jobs: int | None
    systems: Collection[str]
    only: str
    timeout: float | None
    _environments: dict[str, Environment] = field(default_factory=dict)

    def jobs(self, usual: int) -> int:
        """The size of a trial: `usual`, unless --jobs or --quick says otherwise."""
        return self.fixed_jobs or max(round(usual * self.scale), FEWEST_JOBS)

    def jobs_up_to(self, usual: int) -> int:
        """For jobs that each take long or are large, of which --jobs can only ask for fewer."""
        return min(self.jobs(usual), usual)

    def compare(
        self,
        title: str,
        trials: Mapping[str, Trial],
        *,
        baseline: Collection[str] | None = None,
        ratios: Sequence[str] = (),
        timeout: float = TRIAL_SECONDS,
    ) -> None:
        """Run the trials in turn, each in a new process on a new database, and print a table.

        The metrics in `ratios` (by default the first) are also shown divided by the best median
        among the trials in `baseline` (by default the first). A trial fails after `timeout`
        seconds, unless --timeout says otherwise.
        """
        if not trials or not self.wants(title):
            return
        names = list(trials)
        comparison = Comparison(
            self.report.suite,
            title,
            baseline=names[:1] if baseline is None else list(baseline),
            ratios=list(ratios),
            runs={name: [] for name in names},
        )
        for run in range(self.runs):
            first = run % len(names)  # nobody always goes first, or always follows a slow one
            for name in names[first:] + names[:first]:
                if name in comparison.errors:
                    continue
                with self.report.status(f"{title}: {name}, run {run + 1} of {self.runs}"):
                    try:
                        comparison.runs[name].append(self._measure(name, trials[name], timeout))
                    except ProcessFailed as error:
                        comparison.errors[name] = str(error)
        self.report.add(comparison)

    def race(
        self,
        title: str,
        trial: Callable[..., Metrics],
        load: Workload,
        *,
        entries: Sequence[Entry] = CATALOGUE,
        usual: Collection[str] = ("sqla_queue", "pgqueuer", "pgmq"),
        ratios: Sequence[str] = (),
    ) -> None:
        """Compare systems on one of `perf.trials`, with ratios to the best PostgreSQL peer.

        Those named in `usual` take part unless --system names others.
        """
        if not self.wants(title):
            return
        wanted = self.systems or usual
        chosen = [
            entry
            for entry in entries
            if ("all" in wanted or entry.system in wanted) and load.needs <= entry.supports
        ]
        trials: dict[str, Trial] = {}
        for entry in chosen:
            with self.report.status(f"Installing {entry.system}"):
                self._environments[entry.name] = prepare(entry)
            trials[entry.name] = partial(trial, entry=entry, load=load)
        peers = [entry.name for entry in chosen if entry.role == "peer"]
        self.compare(title, trials, baseline=peers, ratios=ratios)
        self._environments.clear()

    def wants(self, title: str) -> bool:
        """Whether --only lets a table of this title run."""
        return self.only.casefold() in title.casefold()

    def _measure(self, name: str, trial: Trial, timeout: float) -> Metrics:
        environment = self._environments.get(name, Environment())
        with scratch_database(self.server) as url:
            database.execute(url, "CHECKPOINT")
            with spawn(partial(trial, url), environment.python, PATH=environment.path) as child:
                return child.result(self.timeout or timeout)
