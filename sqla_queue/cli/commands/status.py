"""`sqla-queue status` and `workers`, which show what the queues are doing now."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column
from sqlalchemy.exc import DBAPIError

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queues_argument
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import POSITIVE_DURATION, json_option
from sqla_queue.cli.terminal import text
from sqla_queue.jobs.pause import ALL_QUEUES
from sqla_queue.jobs.presence import WorkerRecord
from sqla_queue.monitoring.formatting import (
    counted,
    describe_error,
    format_count,
    format_duration,
    relative,
)
from sqla_queue.monitoring.named_queues import unworked_queues, with_all_queues
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.states import worker_badge
from sqla_queue.monitoring.tenants import label_of, latest_reports
from sqla_queue.queries.counts import Overview
from sqla_queue.queries.depths import LIVE_STATES, QueueDepth

Report = list[tuple[str, Overview, set[str]]]
"""Each table's name, its overview, and its queues that lack a worker."""


@click.command("status")
@queues_argument
@click.option("--watch", "-w", is_flag=True, help="Keep the view up to date, until Ctrl-C.")
@click.option(
    "--interval", type=POSITIVE_DURATION, default="2s", show_default=True, help="With --watch."
)
@click.option("--exact", is_flag=True, help="Count every job, however long that takes.")
@json_option
def status_command(
    queues: list[BaseQueue], watch: bool, interval: float, exact: bool, as_json: bool
) -> None:
    """Show each queue's depth, lag and workers.

    Numbers marked ~ are estimates, which only very large tables get.

    \b
    Examples:
      sqla-queue status shop:jobs
      sqla-queue status shop:jobs shop:emails --watch
      sqla-queue status shop:jobs --json | jq '.[0].counts.dead'
    """
    console, report = terminal.console(), read(queues, exact=exact)
    updates = _updates(report, queues, interval, exact) if watch else [report]
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for latest in updates:
                report, warning = (report, latest) if isinstance(latest, str) else (latest, "")
                live.update(Group(view(report), text(warning, "red")), refresh=True)
    for latest in updates:
        if isinstance(latest, str):
            say(latest, stderr=True)
        elif as_json:
            print_json(_documents(latest), indent=None if watch else 2)
        else:
            console.print(view(latest))


def read(queues: list[BaseQueue], *, exact: bool = False) -> Report:
    report = []
    for queue in queues:
        with open_session(queue) as session:
            overview = with_all_queues(queue, session, queue.overview(session, exact=exact))
            report.append((label_of(queue), overview, unworked_queues(queue, session, overview)))
    return report


def view(report: Report) -> RenderableType:
    parts = [part for each in report for part in ("", *_section(*each))]
    return Group(*parts[1:])


def _updates(
    first: Report, queues: list[BaseQueue], interval: float, exact: bool
) -> Iterator[Report | str]:
    """Yield a report at every interval, or an error message while the database is unreachable."""
    yield first
    while True:
        time.sleep(interval)
        try:
            yield read(queues, exact=exact)
        except DBAPIError as error:
            yield f"Not up to date. {describe_error(error)}"


def _section(table: str, overview: Overview, unworked: set[str]) -> Iterator[RenderableType]:
    counts, alive = overview.counts, [worker for worker in overview.workers if worker.is_alive]
    totals = ", ".join(
        f"{format_count(jobs, is_estimate=status in counts.estimated)} {status}"
        for status, jobs in counts.items()
        if jobs
    )
    yield text(table, "bold") + f": {totals or 'no jobs'}"
    numbers = [Column(title.capitalize(), justify="right") for title in (*LIVE_STATES, "lag")]
    rows = (_depth_row(depth, depth.queue not in unworked) for depth in overview.depths)
    yield terminal.table(["Queue", *numbers, ""], rows)
    if ALL_QUEUES in overview.paused:
        yield text("All queues are paused.", "yellow")
    running, slots = sum(w.running for w in alive), sum(w.concurrency for w in alive)
    busy = f", with {running:,} of {counted(slots, 'slot')} busy" if alive else ""
    silent = len(overview.workers) - len(alive)
    yield f"{counted(len(alive), 'worker')} alive{busy}{f'; {silent} silent' if silent else ''}."
    if overview.schedules:
        total = counted(sum(each.schedules for each in overview.schedules), "schedule")
        overdue = sum(each.overdue for each in overview.schedules)
        yield text(f"{total}, {overdue:,} overdue.", "red" if overdue else "")


def _depth_row(depth: QueueDepth, is_worked: bool) -> list[object]:
    numbers = [
        text(
            format_count(getattr(depth, state), is_estimate=state in depth.estimated),
            "dim" if not getattr(depth, state) else "red" if state == "dead" else "",
        )
        for state in LIVE_STATES
    ]
    remark = "paused" if depth.is_paused else "no worker" if depth.due and not is_worked else ""
    lag = None if depth.lag is None else format_duration(depth.lag)
    return [depth.queue, *numbers, lag, text(remark, "yellow")]


def _documents(report: Report) -> list[dict[str, Any]]:
    return [
        {
            "table": table,
            "counts": dict(overview.counts),
            "estimated": sorted(overview.counts.estimated),
            "depths": [asdict(q) | {"estimated": sorted(q.estimated)} for q in overview.depths],
            "paused": overview.paused,
            "workers": overview.workers,
            "schedules": overview.schedules,
        }
        for table, overview, _ in report
    ]


@click.command("workers")
@queues_argument
@json_option
def workers_command(queues: list[BaseQueue], as_json: bool) -> None:
    """List the workers, alive or lately gone silent.

    \b
    Example:
      sqla-queue workers shop:jobs
    """
    documents, rows = [], []
    found: dict[str, list[WorkerRecord]] = {}
    for queue in queues:
        with open_session(queue) as session:
            workers, now = queue.workers(session), database_time(session)
        found.setdefault(label_of(queue, with_schema=False), []).extend(workers)
    for table, workers in found.items():
        documents += [{"table": table, **asdict(each)} for each in latest_reports(workers)]
        rows += [[table, *_worker_row(each, now)] for each in latest_reports(workers)]
    if as_json:
        print_json(documents)
    else:
        columns = ["Table", "Worker", "Queues", "Running", "Jobs ended", "Last seen", "State", ""]
        terminal.print_table(columns, rows, empty="No workers.")


def _worker_row(worker: WorkerRecord, now: datetime) -> list[object]:
    return [
        worker.name,
        ", ".join(worker.queues) or "all",
        f"{worker.running}/{worker.concurrency}" if worker.is_alive else "unknown",
        f"{worker.jobs_ended:,}",
        relative(worker.seen_at, now),
        terminal.badge(worker_badge(worker)),
        "; ".join(worker.problems) if worker.is_alive else None,
    ]
