"""`sqla-queue metrics`."""

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queues_argument


@click.command("metrics")
@queues_argument
@click.option("--port", type=click.IntRange(0, 65535), help="Serve them, rather than print once.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to serve on.")
def command(queues: list[BaseQueue], port: int | None, host: str) -> None:
    """Print or serve Prometheus metrics.

    \b
    Examples:
      sqla-queue metrics shop:jobs
      sqla-queue metrics shop:jobs --port 9187
    """
    from sqla_queue.monitoring.prometheus import QueueCollector  # first, to name a missing extra

    # isort: split
    from prometheus_client import CollectorRegistry, generate_latest, start_http_server

    registry = CollectorRegistry()
    registry.register(QueueCollector(*queues))
    if port is None:
        for line in generate_latest(registry).decode().split("\n")[:-1]:
            terminal.say(line)
        return
    server, thread = start_http_server(port, host, registry)
    terminal.say(f"Serving metrics at http://{host}:{server.server_port}/metrics", stderr=True)
    thread.join()
