"""`sqla-queue workers`."""

from dataclasses import asdict
from datetime import datetime

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queues_argument
from sqla_queue.cli.output import print_json
from sqla_queue.cli.parameters import json_option
from sqla_queue.monitoring.formatting import relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.states import worker_badge
from sqla_queue.operations.presence import WorkerRecord


@click.command("workers")
@queues_argument
@json_option
def command(queues: list[BaseQueue], as_json: bool) -> None:
    """List the workers, alive or lately gone silent.

    \b
    Example:
      sqla-queue workers shop:jobs
    """
    documents, rows = [], []
    for queue in queues:
        with open_session(queue) as session:
            workers, now = queue.workers(session), database_time(session)
        documents += [{"table": queue.table.fullname, **asdict(each)} for each in workers]
        rows += [[queue.table.fullname, *_row(each, now)] for each in workers]
    if as_json:
        print_json(documents)
    else:
        columns = ["Table", "Worker", "Queues", "Running", "Jobs ended", "Last seen", "State", ""]
        terminal.print_table(columns, rows, empty="No workers.")


def _row(worker: WorkerRecord, now: datetime) -> list[object]:
    return [
        worker.name,
        ", ".join(worker.queues) or "all",
        f"{worker.running}/{worker.concurrency}",
        f"{worker.jobs_ended:,}",
        relative(worker.seen_at, now),
        terminal.badge(worker_badge(worker)),
        "; ".join(worker.problems) if worker.is_alive else None,
    ]
