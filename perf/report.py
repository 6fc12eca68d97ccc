"""Medians, spreads and ratios, as tables and as JSON."""

import json
import os
import platform
import statistics
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import click
import psutil
from rich import box
from rich.console import Console
from rich.table import Table
from sqlalchemy import URL

from perf import database
from perf.stats import Metrics


class Comparison:
    def __init__(
        self, title: str, names: Sequence[str], baseline: Collection[str], ratios: Sequence[str]
    ) -> None:
        self.title = title
        self.baseline = baseline
        self._ratios = ratios
        self.samples: dict[str, list[Metrics]] = {name: [] for name in names}
        self.errors: dict[str, str] = {}

    @property
    def units(self) -> list[str]:
        runs = (run for runs in self.samples.values() for run in runs)
        return list(dict.fromkeys(unit for run in runs for unit in run))

    @property
    def ratio_units(self) -> Sequence[str]:
        return self._ratios or self.units[:1]

    def values(self, name: str, unit: str) -> list[float]:
        """One figure for each run. A trial that failed in any run has none."""
        runs = [] if name in self.errors else self.samples[name]
        return [run[unit] for run in runs if unit in run]

    def median(self, name: str, unit: str) -> float | None:
        values = self.values(name, unit)
        return statistics.median(values) if values else None

    def ratio(self, name: str, unit: str) -> float | None:
        """This trial's median over the best median in the baseline."""
        own = self.median(name, unit)
        others = [
            median for other in self.baseline if (median := self.median(other, unit)) is not None
        ]
        best = (max if unit.endswith("/s") else min)(others, default=0)
        return own / best if own is not None and best > 0 else None

    def table(self) -> Table:
        table = Table(
            title=self.title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(self.title)
        )
        table.add_column()
        for unit in self.units:
            table.add_column(unit, justify="right")
            if unit in self.ratio_units:
                table.add_column("ratio", justify="right")
        for name in self.samples:
            cells = [f"{name} (failed)" if name in self.errors else name]
            for unit in self.units:
                cells.append(_with_spread(self.values(name, unit)))
                if unit in self.ratio_units:
                    ratio = self.ratio(name, unit)
                    cells.append("" if ratio is None else f"{ratio:.2f}x")
            table.add_row(*cells)
        return table

    def as_json(self) -> dict[str, object]:
        trials = {
            name: {
                "median": {unit: self.median(name, unit) for unit in self.units},
                "ratio": {unit: self.ratio(name, unit) for unit in self.ratio_units},
                "runs": runs,
                "error": self.errors.get(name),
            }
            for name, runs in self.samples.items()
        }
        return {"title": self.title, "baseline": list(self.baseline), "trials": trials}


class Report:
    def __init__(self, server: URL, output: Path | None) -> None:
        self.suite = ""
        self.failed = False
        self.comparisons: list[dict[str, object]] = []
        self._output = output
        self._console = Console(markup=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = 200
        self._machine = {
            "platform": f"{platform.system()} {platform.machine()}",
            "cores": os.cpu_count(),
            "memory GiB": round(psutil.virtual_memory().total / 2**30),
            "Python": platform.python_version(),
            "PostgreSQL": database.scalar(server, "SHOW server_version"),
            "fsync": database.scalar(server, "SHOW fsync"),
            "shared_buffers": database.scalar(server, "SHOW shared_buffers"),
        }
        self._console.print(", ".join(f"{key} {value}" for key, value in self._machine.items()))
        self._console.print("Medians (lowest to highest run). Ratios are to the best baseline.\n")
        self._save()  # a path that can't be written should fail now, not after the first table

    def status(self, message: str) -> AbstractContextManager[object]:
        return self._console.status(message, refresh_per_second=1)

    def note(self, message: str) -> None:
        self._console.print(message, style="yellow")

    def add(self, comparison: Comparison) -> None:
        self._console.print(comparison.table())
        for name, error in comparison.errors.items():
            self.failed = True
            self._console.print(f"{name} failed with {error}", style="red")
        self.comparisons.append({"suite": self.suite, **comparison.as_json()})
        self._save()

    def _save(self) -> None:
        if self._output:
            document = {"machine": self._machine, "comparisons": self.comparisons}
            try:
                self._output.write_text(json.dumps(document, indent=2) + "\n")
            except OSError as error:
                raise click.FileError(str(self._output), error.strerror) from None


def _with_spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    median, low, high = map(_number, (statistics.median(values), min(values), max(values)))
    return median if low == high else f"{median} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
