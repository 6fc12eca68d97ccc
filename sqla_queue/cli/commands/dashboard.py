"""`sqla-queue dashboard`."""

import os

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.application import whole_queues_argument


@click.command("dashboard")
@whole_queues_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The port to listen on: 8321 by default, 0 for any free one.",
)
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.option(
    "--allowed-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A further host name to answer to, such as a proxy's. Repeatable.",
)
def dashboard_command(
    queues: list[BaseQueue],
    host: str,
    port: int | None,
    read_only: bool,
    allowed_hosts: tuple[str, ...],
) -> None:
    """Serve the web dashboard.

    Open the URL that it prints, which holds a token. The token is new at every start, unless
    SQLA_QUEUE_DASHBOARD_TOKEN sets it.

    \b
    Examples:
      sqla-queue dashboard shop:jobs
      sqla-queue dashboard shop:jobs shop:emails --read-only --port 9000
    """
    # Imported here, so that `sqla-queue --help` works without the dashboard's extra.
    from sqla_queue.dashboard.standalone import DEFAULT_PORT, serve

    serve(
        queues,
        host=host,
        port=DEFAULT_PORT if port is None else port,
        read_only=read_only,
        token=os.environ.get("SQLA_QUEUE_DASHBOARD_TOKEN", "").strip() or None,
        allowed_hosts=allowed_hosts,
    )
