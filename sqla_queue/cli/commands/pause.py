"""`sqla-queue pause` and `resume`."""

from collections.abc import Collection, Sequence

import click

from sqla_queue.cli.application import Command, split_off_queue, words_argument
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import json_option
from sqla_queue.cli.spelling import spelled_like
from sqla_queue.jobs.pause import ALL_QUEUES
from sqla_queue.monitoring.named_queues import declared_queues
from sqla_queue.monitoring.sessions import open_session

_queue_option = click.option(
    "--queue", "-q", "more_names", multiple=True, metavar="QUEUE", help="The same as QUEUE."
)


def _named_queues(command: Command) -> Command:
    return words_argument("[QUEUE]...")(_queue_option(json_option(command)))


@click.command("pause")
@_named_queues
def pause_command(words: Sequence[str], more_names: Sequence[str], as_json: bool) -> None:
    """Stop workers taking jobs from some queues, or all.

    Running jobs carry on, and new ones can still be enqueued.

    \b
    Examples:
      sqla-queue pause shop:jobs mail
      sqla-queue pause shop:jobs
    """
    queue, rest = split_off_queue(words)
    with open_session(queue) as session:
        known = declared_queues(queue) | {depth.queue for depth in queue.depths(session)}
        names = _names(known, [*rest, *more_names])
        for name in names:
            queue.pause(session, name)
        paused = queue.paused(session)
        session.commit()
    for name in names:
        if name and name not in known:
            others = ", ".join(sorted(known))
            say(f"Warning: no task or job uses {name!r}, only {others}", stderr=True)
    _report(paused, as_json)


@click.command("resume")
@_named_queues
def resume_command(words: Sequence[str], more_names: Sequence[str], as_json: bool) -> None:
    """Undo `pause` for some queues, or all.

    Undoing a pause of all leaves the queues that were paused by name.

    \b
    Examples:
      sqla-queue resume shop:jobs mail
      sqla-queue resume shop:jobs
    """
    queue, rest = split_off_queue(words)
    with open_session(queue) as session:
        before = queue.paused(session)
        for name in _names(before, [*rest, *more_names]):
            queue.resume(session, name)
            if name and name not in before:
                say(f"Warning: {name!r} was not paused", stderr=True)
        paused = queue.paused(session)
        session.commit()
    _report(paused, as_json)


def _names(known: Collection[str], typed: Sequence[str]) -> list[str | None]:
    """The named queues that were typed. `None` stands for all, as does naming none."""
    return [None if name == ALL_QUEUES else spelled_like(known, name) for name in typed] or [None]


def _report(paused: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"paused": paused})
    elif ALL_QUEUES in paused:
        say("All queues are paused.")
    else:
        say(f"Paused: {', '.join(paused)}." if paused else "No queue is paused.")
