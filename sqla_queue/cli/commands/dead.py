"""`sqla-queue dead`."""

from datetime import datetime

import click
from rich.table import Column

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queue_argument
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import json_option
from sqla_queue.monitoring.formatting import counted, first_line, relative
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.queries.dead_letters import DeadLetterGroup, DeadLetters
from sqla_queue.queries.parsing import key_as_text


@click.command("dead")
@queue_argument
@click.option(
    "--limit", "-n", type=click.IntRange(1), default=50, show_default=True, help="The most groups."
)
@click.option("--offset", type=click.IntRange(0), default=0, help="Skip so many groups.")
@json_option
def dead_command(queue: BaseQueue, limit: int, offset: int, as_json: bool) -> None:
    """Show dead jobs, grouped by task and cause, the largest groups first.

    In the errors, # stands for ids, addresses and whatever else is no part of the cause.

    \b
    Examples:
      sqla-queue dead shop:jobs
      sqla-queue retry shop:jobs --task charge --error-pattern 'TimeoutError: no answer in # s'
    """
    with open_session(queue) as session:
        groups, now = (
            queue.dead_letters(session, limit=limit, offset=offset),
            database_time(session),
        )
    if as_json:
        print_json(list(groups))
    else:
        _print_groups(groups, now)
    if (left := groups.groups - offset - limit) > 0:
        say(f"{counted(left, 'more group')}: add --offset {offset + limit}", stderr=True)


def _print_groups(groups: DeadLetters, now: datetime) -> None:
    rows = [
        [
            f"{group.count:,}{'+' if group.is_estimate else ''}",
            group.task,
            group.last_at and relative(group.last_at, now),
            key_as_text(group.example_id),
            group.error_pattern,
            _examples(group),
        ]
        for group in groups
    ]
    jobs = Column("Jobs", justify="right")
    empty = "No more groups." if groups.jobs else "No dead jobs."
    terminal.print_table(
        [jobs, "Task", "Latest", "Its id", "Error", "For example"], rows, empty=empty
    )


def _examples(group: DeadLetterGroup) -> str:
    """What the pattern's # stand for: the values that differ, or else the one error."""
    if group.varying or "#" not in group.error_pattern:
        return "; ".join(", ".join(values[:3]) for values in group.varying)
    return first_line(group.example_error or "")
