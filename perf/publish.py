"""Turn saved results into the manual's charts and tables."""

import json
from pathlib import Path
from typing import Any

import click

from perf import charts, tables
from perf.comparison import Comparison
from perf.process import ROOT
from perf.report import describe

HEADLINE_ROWS = "Jobs that write a row"
HEADLINE_ENQUEUE = "Enqueue, 1000 jobs a transaction"


@click.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=ROOT / "docs" / "images",
    help="The folder for the charts.  [default: docs/images]",
)
def main(files: tuple[Path, ...], images: Path) -> None:
    """Draw charts, and print Markdown tables, from the FILES that `--json` wrote.

    Of tables with the same title, that in the last file counts.
    """
    machines, comparisons = zip(*map(_read, files), strict=True)
    latest = list({each.title: each for saved in comparisons for each in saved}.values())

    def of(*suites: str) -> list[Comparison]:
        return [each for suite in suites for each in latest if each.suite == suite]

    rows = [each for each in of("session") if each.title.startswith(HEADLINE_ROWS)]
    plain = of("drain") + [each for each in of("enqueue") if each.title == HEADLINE_ENQUEUE]
    peers = " or ".join(dict.fromkeys(name for each in of("workloads") for name in each.baseline))
    drawings = {
        "headline": (charts.rates, rows, "Jobs a second that write a row, in one process"),
        "plain": (charts.rates, plain, "Jobs a second that do nothing, in one process"),
        "ladder": (charts.rates, of("ladder"), "What each technique buys, in jobs a second"),
        "workloads": (charts.ratios, of("workloads"), f"The rate of sqla_queue over {peers}"),
    }
    for name, (draw, shown, title) in drawings.items():
        if shown:
            draw(shown, title).savefig(images / f"{name}.png", dpi=110)

    sections = {"Machine": "\n\n".join(dict.fromkeys(machines))}
    if shown := of("drain", "enqueue"):
        sections["Every system"] = tables.side_by_side(shown)
    if shown := of("workloads"):
        sections["Workloads"] = tables.against_the_peer(shown)
    sections |= {f"{each.title} (`{each.suite}`)": tables.in_full(each) for each in latest}
    click.echo("\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items()))


def _read(file: Path) -> tuple[str, list[Comparison]]:
    try:
        saved: dict[str, Any] = json.loads(file.read_text())
        return describe(saved["machine"]), [
            Comparison.from_json(each) for each in saved["comparisons"]
        ]
    except (ValueError, KeyError, TypeError):
        raise click.FileError(str(file), "it isn't the output of `python -m perf --json`") from None


if __name__ == "__main__":
    main()
