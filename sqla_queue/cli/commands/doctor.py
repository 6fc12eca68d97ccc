"""`sqla-queue doctor`."""

import sys
from dataclasses import asdict
from itertools import compress
from operator import not_
from typing import Any

import click
from rich.padding import Padding

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.application import whole_queues_argument
from sqla_queue.cli.output import print_json
from sqla_queue.cli.parameters import DURATION, json_option
from sqla_queue.cli.terminal import console, table, text
from sqla_queue.monitoring.doctor import Diagnosis, Severity, Thresholds, diagnose
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.monitoring.tenants import each_schema

_STYLES = {Severity.WARNING: "yellow", Severity.CRITICAL: "bold red"}
_SIGNS = {True: text("yes", "yellow"), False: "no", None: ""}


@click.command("doctor")
@whole_queues_argument
@click.option(
    "--max-wait",
    type=DURATION,
    default=Thresholds.max_wait,
    show_default=True,
    help="How long a due job may wait before that is a finding.",
)
@click.option(
    "--max-stall",
    type=DURATION,
    default=Thresholds.max_stall,
    show_default=True,
    help="How long a due job may lie with no worker, or beside a free slot.",
)
@click.option(
    "--max-snapshot-age",
    type=DURATION,
    default=Thresholds.max_snapshot_age,
    show_default=True,
    help="How long anything may hold vacuum back before that is a finding.",
)
@json_option
def doctor_command(queues: list[BaseQueue], as_json: bool, **limits: Any) -> None:
    """Look for trouble, and say what to do about it.

    It writes nothing. The exit code is 1 if there are findings.

    \b
    Examples:
      sqla-queue doctor shop:jobs
      sqla-queue doctor shop:jobs --json --max-wait 1h
    """
    thresholds = Thresholds(**limits)
    diagnoses, queues = [], [tenant for queue in queues for tenant in each_schema(queue)]
    for queue in queues:
        with open_session(queue) as session:
            diagnoses.append(diagnose(session, queue, thresholds))
    is_healthy = all(each.is_healthy for each in diagnoses)
    if as_json:
        documents = [{**asdict(each), "advises_broker": each.advises_broker} for each in diagnoses]
        print_json({"healthy": is_healthy, "queues": documents})
    else:
        is_brief = [bool(queue.schema) and len(queues) > 1 for queue in queues]
        for diagnosis in compress(diagnoses, map(not_, is_brief)):
            _show(diagnosis)
        if any(is_brief):
            _show_tenants(list(compress(diagnoses, is_brief)))
    sys.exit(0 if is_healthy else 1)


def _show(diagnosis: Diagnosis) -> None:
    out = console()
    rows = [(each.title, each.summary, _SIGNS[each.is_sign]) for each in diagnosis.readings]
    out.print(text(diagnosis.table, "bold"))
    out.print(table(["Check", "Reading", "Sign of outgrowing"], rows))
    out.print()
    for finding in diagnosis.findings:
        out.print(text(f"{finding.severity}: {finding.summary}", _STYLES[finding.severity]))
        out.print(Padding(text(finding.remedy), (0, 0, 1, 2), expand=False))
    for line in diagnosis.unseen:
        out.print(text(f"not seen: {line}", "dim"))
    if diagnosis.is_healthy:
        out.print(text("No findings", "green"))


def _show_tenants(diagnoses: list[Diagnosis]) -> None:
    """Print the tenants' findings without their readings. One that several share is shown once."""
    out, tables_of = console(), dict[tuple[Severity, str, str], list[str]]()
    for diagnosis in diagnoses:
        for each in diagnosis.findings:
            key = (each.severity, each.summary, each.remedy)
            tables_of.setdefault(key, []).append(diagnosis.table)
    for (severity, summary, remedy), tables in tables_of.items():
        out.print(
            text("all schemas" if len(tables) == len(diagnoses) else ", ".join(tables), "bold")
        )
        out.print(text(f"{severity}: {summary}", _STYLES[severity]))
        out.print(Padding(text(remedy), (0, 0, 1, 2), expand=False))
    healthy = sum(each.is_healthy for each in diagnoses)
    out.print(f"No findings in {healthy:,} of {len(diagnoses):,} schemas. For more, add --schema.")
