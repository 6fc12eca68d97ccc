"""`sqla-queue metrics`."""

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.application import whole_queues_argument
from sqla_queue.cli.output import say
from sqla_queue.extras import needs_extra


@click.command("metrics")
@whole_queues_argument
@click.option("--port", type=click.IntRange(0, 65535), help="Serve them, rather than print once.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to serve on.")
def metrics_command(queues: list[BaseQueue], port: int | None, host: str) -> None:
    """Print or serve Prometheus metrics.

    \b
    Examples:
      sqla-queue metrics shop:jobs
      sqla-queue metrics shop:jobs --port 9187
    """
    # Imported here, so that `sqla-queue --help` works without the prometheus extra.
    with needs_extra("prometheus"):
        from prometheus_client import CollectorRegistry, generate_latest, start_http_server

    from sqla_queue.monitoring.prometheus import QueueCollector

    registry = CollectorRegistry()
    registry.register(QueueCollector(*queues))
    if port is None:
        for line in generate_latest(registry).decode().split("\n")[:-1]:
            say(line)
        return
    server, thread = start_http_server(port, host, registry)
    say(f"Serving metrics at http://{host}:{server.server_port}/metrics", stderr=True)
    thread.join()
