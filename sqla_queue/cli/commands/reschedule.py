"""`sqla-queue reschedule`, which picks jobs as `retry` and `cancel` do."""

from collections.abc import Sequence
from typing import Any

import click

from sqla_queue.cli.commands.changes import change_jobs, selection_options
from sqla_queue.cli.parameters import DURATION, run_at_option
from sqla_queue.monitoring.job_changes import RESCHEDULE


@click.command("reschedule")
@click.option("--now", is_flag=True, help="Run them now.")
@click.option("--delay", type=DURATION, help="Run them this long from now, as in 5m.")
@run_at_option
@click.option("--priority", type=int, help="Higher runs first.")
@click.option("--to-queue", metavar="QUEUE", help="Move them to this named queue.")
@selection_options
def reschedule_command(words: Sequence[str], now: bool, to_queue: str | None, **given: Any) -> None:
    """Give jobs that wait another time, priority or queue.

    \b
    Examples:
      sqla-queue reschedule shop:jobs 42 --now
      sqla-queue reschedule shop:jobs --task send_newsletter --delay 2h
      sqla-queue reschedule shop:jobs --queue mail --to-queue bulk --priority -1
    """
    move = {name: given.pop(name) for name in ("delay", "run_at", "priority")}
    if now + (move["delay"] is not None) + (move["run_at"] is not None) > 1:
        raise click.UsageError("Give only one of --now, --delay and --run-at")
    move |= {"queue": to_queue, "delay": 0 if now else move["delay"]}
    if all(value is None for value in move.values()):
        raise click.UsageError(
            "Say what to change: --now, --delay, --run-at, --priority or --to-queue"
        )
    change_jobs(RESCHEDULE, move, words, **given)
