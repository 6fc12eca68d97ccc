"""`sqla-queue pause`."""

from collections.abc import Sequence

import click

from sqla_queue.cli.application import split_off_queue
from sqla_queue.cli.output import say
from sqla_queue.cli.pausing import named_queues, report, spelled_like
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.monitoring.states import declared_queues


@click.command("pause")
@named_queues
def command(words: Sequence[str], more_names: Sequence[str], as_json: bool) -> None:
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
        names = [spelled_like(known, name) for name in (*rest, *more_names)]
        for name in names or [None]:
            queue.pause(session, name)
        paused = queue.paused(session)
        session.commit()
    for name in names:
        if name and name not in known:
            others = ", ".join(sorted(known))
            say(f"Warning: no task or job uses {name!r}, only {others}", stderr=True)
    report(paused, as_json)
