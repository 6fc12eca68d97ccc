"""`sqla-queue resume`."""

from collections.abc import Sequence

import click

from sqla_queue.cli.application import split_off_queue
from sqla_queue.cli.output import say
from sqla_queue.cli.pausing import named_queues, report, spelled_like
from sqla_queue.monitoring.sessions import open_session


@click.command("resume")
@named_queues
def command(words: Sequence[str], more_names: Sequence[str], as_json: bool) -> None:
    """Undo `pause` for some queues, or all.

    \b
    Examples:
      sqla-queue resume shop:jobs mail
      sqla-queue resume shop:jobs
    """
    queue, rest = split_off_queue(words)
    with open_session(queue) as session:
        before = queue.paused(session)
        for name in [spelled_like(before, name) for name in (*rest, *more_names)] or [None]:
            queue.resume(session, name)
            if name and name not in before:
                say(f"Warning: {name!r} was not paused", stderr=True)
        paused = queue.paused(session)
        session.commit()
    report(paused, as_json)
