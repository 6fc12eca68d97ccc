"""`sqla-queue maintain`."""

import sys
from contextlib import closing

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.application import queues_argument
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import POSITIVE_DURATION, json_option
from sqla_queue.connections.service_connection import STATEMENT_TIMEOUT, ServiceConnection
from sqla_queue.maintenance.history import hand_over_to_partman, shorten
from sqla_queue.maintenance.maintainer import DEFAULT_STATEMENT_TIMEOUT, PURPOSE, Maintainer, Report
from sqla_queue.monitoring.sessions import monitoring_engine
from sqla_queue.monitoring.tenants import label_of
from sqla_queue.schema.columns import columns_of
from sqla_queue.worker.maintenance import maintain


@click.command("maintain")
@queues_argument
@click.option(
    "--statement-timeout",
    type=POSITIVE_DURATION,
    default=DEFAULT_STATEMENT_TIMEOUT,
    show_default=True,
    help="The longest that one statement may keep finishing jobs waiting.",
)
@click.option("--partman", is_flag=True, help="Hand history's partitions over to pg_partman.")
@click.option(
    "--shorten-history",
    is_flag=True,
    help="Keep history for this model's period, even if a longer one was chosen before.",
)
@json_option
def maintain_command(
    queues: list[BaseQueue],
    statement_timeout: float,
    partman: bool,
    shorten_history: bool,
    as_json: bool,
) -> None:
    """Make and drop history partitions, and rebuild bloated indexes.

    Workers do all this themselves if their role owns the tables. If it doesn't, run this from
    cron as the owner. The exit code is 1 if anything was left undone.

    \b
    Examples:
      sqla-queue maintain shop:jobs
      sqla-queue maintain shop:jobs --statement-timeout 30s
      sqla-queue maintain shop:jobs --partman
    """
    reports = {
        label_of(queue): _maintain(queue, statement_timeout, partman, shorten_history)
        for queue in queues
    }
    if as_json:
        print_json(reports)
    else:
        for table, report in reports.items():
            for line in [*report.done, *report.put_off, *report.refused] or ["Nothing to do"]:
                say(f"{table}: {line}")
    if any(report.put_off or report.refused for report in reports.values()):
        sys.exit(1)


def _maintain(
    queue: BaseQueue, statement_timeout: float, partman: bool, shorten_history: bool
) -> Report:
    engine, c = monitoring_engine(queue), columns_of(queue.model)
    with closing(
        ServiceConnection(engine, PURPOSE, timeout=STATEMENT_TIMEOUT + statement_timeout)
    ) as database:
        maintainer = Maintainer(engine, database, c, statement_timeout, on_request=True)
        if shorten_history and maintainer.job_columns:
            shorten(maintainer, maintainer.job_columns)
        report = maintain(maintainer)
        if partman and c.as_jobs:
            hand_over_to_partman(maintainer, c.as_jobs)
        return report
