"""Alternating comparisons: the one thing that a suite asks of the harness."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import URL

from perf import database
from perf.catalogue import CATALOGUE, Entry
from perf.environments import Environment, prepare
from perf.process import ProcessFailed, spawn
from perf.report import Comparison, Report
from perf.stats import Metrics
from perf.workload import Workload
from sqla_queue.testing.postgres import scratch_database

FEWEST_JOBS = 10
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
    _environments: dict[str, Environment] = field(default_factory=dict)

    def jobs(self, usual: int) -> int:
        """The size of a trial: `usual`, unless --jobs or --quick says otherwise."""
        return self.fixed_jobs or max(round(usual * self.scale), FEWEST_JOBS)

    def compare(
        self,
        title: str,
        trials: Mapping[str, Trial],
        *,
        baseline: Collection[str] | None = None,
        ratios: Sequence[str] = (),
    ) -> None:
        """Run the trials in turn, each in a new process on a new database, and print a table.

        The metrics in `ratios` (by default the first) are also shown divided by the best median
        among the trials in `baseline` (by default the first).
        """
        if not trials or not self._wanted(title):
            return
        names = list(trials)
        comparison = Comparison(title, names, names[:1] if baseline is None else baseline, ratios)
        for run in range(self.runs):
            first = run % len(names)  # nobody always goes first, or always follows a slow one
            for name in names[first:] + names[:first]:
                if name in comparison.errors:
                    continue
                with self.report.status(f"{title}: {name}, run {run + 1} of {self.runs}"):
                    try:
                        comparison.samples[name].append(self._measure(name, trials[name]))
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
        usual: Collection[str] = ("sqla_queue", "pgqueuer"),
        ratios: Sequence[str] = (),
    ) -> None:
        """Compare systems on one of `perf.trials`, with ratios to the best peer.

        Those named in `usual` take part unless --system names others.
        """
        if not self._wanted(title):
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
            share = 1 if self.fixed_jobs or load.interval else entry.share
            own_load = replace(
                load, jobs=max(round(load.jobs * share), min(load.jobs, FEWEST_JOBS))
            )
            trials[entry.name] = partial(trial, entry=entry, load=own_load)
        peers = [entry.name for entry in chosen if entry.is_peer]
        self.compare(title, trials, baseline=peers, ratios=ratios)
        self._environments.clear()

    def _wanted(self, title: str) -> bool:
        return self.only.casefold() in title.casefold()

    def _measure(self, name: str, trial: Trial) -> Metrics:
        environment = self._environments.get(name, Environment())
        with scratch_database(self.server) as url:
            database.execute(url, "CHECKPOINT")
            with spawn(partial(trial, url), environment.python, PATH=environment.path) as child:
                return child.result()
