"""The command line: start one server and run the chosen suites on it."""

import signal
from pathlib import Path

import click

from perf import suites
from perf.bench import FEWEST_JOBS, TRIAL_SECONDS, Bench
from perf.catalogue import CATALOGUE
from perf.report import Report
from sqla_queue.testing.postgres import temporary_postgres

DEFAULT_SUITES = ("drain", "enqueue")
# Durability stays at its defaults. Checkpoints are taken between trials and not during them.
SETTINGS = {
    "shared_buffers": "1GB",
    "max_connections": "300",
    "max_wal_size": "8GB",
    "checkpoint_timeout": "1h",
    "fsync": "on",
    "synchronous_commit": "on",
    "full_page_writes": "on",
}
SYSTEMS = sorted({"absurd", "recipe", *(entry.system for entry in CATALOGUE)})
SUITES = suites.summaries()
LISTING = "\n".join(f"{name:<12} {summary}" for name, summary in SUITES.items())


@click.command(epilog=f"\b\nSuites:\n{LISTING}")
@click.argument("names", metavar="[SUITE]...", nargs=-1, type=click.Choice([*SUITES, "all"]))
@click.option("--runs", type=click.IntRange(1), help="Runs of each trial.  [default: 3]")
@click.option("--jobs", type=click.IntRange(FEWEST_JOBS), help="The most jobs in a trial.")
@click.option(
    "--system",
    "systems",
    multiple=True,
    type=click.Choice([*SYSTEMS, "all"], False),
    help="A system to measure, instead of the suite's own choice. Repeatable.",
)
@click.option("--only", metavar="TEXT", default="", help="Only tables with TEXT in their title.")
@click.option("--quick", is_flag=True, help="One run with a tenth of the jobs.")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, min_open=True),
    help=f"Fail a trial after this long.  [default: {TRIAL_SECONDS}, more in the long suites]",
)
@click.option(
    "--json",
    "output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write every run to this file, for `python -m perf.publish`.",
)
def main(
    names: tuple[str, ...],
    runs: int | None,
    jobs: int | None,
    systems: tuple[str, ...],
    only: str,
    quick: bool,
    timeout: float | None,
    output: Path | None,
) -> None:
    """Measure sqla_queue beside its peers. SUITE defaults to drain and enqueue; `all` runs all."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with temporary_postgres(version=18, settings=SETTINGS) as server:
        report = Report(server, output)
        bench = Bench(
            server,
            report,
            runs=runs or (1 if quick else 3),
            scale=0.1 if quick else 1,
            fixed_jobs=jobs,
            systems=systems,
            only=only,
            timeout=timeout,
        )
        for name in SUITES if "all" in names else names or DEFAULT_SUITES:
            report.suite = name
            suites.load(name).run(bench)
    if not report.comparisons:
        raise click.ClickException("Nothing in those suites matches --system and --only.")
    if any(comparison.errors for comparison in report.comparisons):
        raise click.ClickException("Some trials failed; their errors are above.")


if __name__ == "__main__":
    main()
