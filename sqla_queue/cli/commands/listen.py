"""`sqla-queue listen`."""

import click
import msgspec

from sqla_queue.cli.application import split_off_queues
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import POSITIVE_DURATION, json_option
from sqla_queue.events.live import Event, listen


@click.command("listen")
@click.argument("words", nargs=-1, required=True, metavar="[APP] CHANNEL...")
@click.option("--limit", "-n", type=click.IntRange(1), help="Exit after this many events.")
@click.option("--timeout", type=POSITIVE_DURATION, help="Fail if nothing comes for this long.")
@json_option
def listen_command(
    words: tuple[str, ...], limit: int | None, timeout: float | None, as_json: bool
) -> None:
    """Print the live events of channels, one a line.

    \b
    Examples:
      sqla-queue listen shop:jobs orders
      sqla-queue listen shop:jobs orders payments --json | jq .payload
    """
    queues, channels = split_off_queues(words)
    if not channels:
        raise click.UsageError("Name a channel, as in: sqla-queue listen shop:jobs orders")
    engine, *others = {queue._definition.binds.engine for queue in queues}
    if any(other.url != engine.url for other in others):
        raise click.UsageError(
            "The application has several databases: name one's queue, as in module:attribute"
        )
    with listen(engine, *channels) as events:
        say(f"Listening on {', '.join(channels)}", stderr=True)
        printed = 0
        while printed != limit:
            if (event := events.get(timeout)) is None:
                raise click.ClickException(f"No event came within {timeout:g} s")
            _print_event(event, as_json)
            printed += not event.missed


def _print_event(event: Event, as_json: bool) -> None:
    if as_json:
        print_json(event, indent=None)
    elif event.missed:
        say(f"Events of {event.channel} may have been missed", stderr=True)
    elif isinstance(event.payload, str):
        say(f"{event.channel} {event.payload}")
    else:
        say(f"{event.channel} {msgspec.json.encode(event.payload).decode()}")
