"""`sqla-queue dead`."""

import click
from rich.table import Column

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queue_argument
from sqla_queue.cli.output import print_json
from sqla_queue.cli.parameters import json_option
from sqla_queue.monitoring.formatting import relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.operations.reading.parsing import key_as_text


@click.command("dead")
@queue_argument
@click.option(
    "--limit", "-n", type=click.IntRange(1), default=50, show_default=True, help="The most groups."
)
@json_option
def command(queue: BaseQueue, limit: int, as_json: bool) -> None:
    """Show dead jobs, grouped by task and error.

    In the errors, # stands for numbers, ids and mail addresses.

    \b
    Examples:
      sqla-queue dead shop:jobs
      sqla-queue retry shop:jobs --task charge --error-pattern 'TimeoutError: no answer in # s'
    """
    with open_session(queue) as session:
        groups, now = queue.dead_letters(session, limit=limit), database_time(session)
    if as_json:
        print_json(groups)
        return
    rows = [
        [
            f"{group.count:,}{'+' if group.is_estimate else ''}",
            group.task,
            group.last_at and relative(group.last_at, now),
            key_as_text(group.example_id),
            group.error_pattern,
        ]
        for group in groups
    ]
    jobs = Column("Jobs", justify="right")
    terminal.print_table([jobs, "Task", "Latest", "Its id", "Error"], rows, empty="No dead jobs.")
