"""`sqla-queue demo`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import click

from sqla_queue.cli import terminal
from sqla_queue.cli.output import say

# The functions import what they need, so that `sqla-queue --help` loads no Alembic and no extra.


@click.command("demo")
@click.option(
    "--dashboard", is_flag=True, help="Keep orders coming, and serve the dashboard until Ctrl-C."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The dashboard's port. Any free one by default.",
)
def demo_command(dashboard: bool, port: int | None) -> None:
    """Watch a small shop place orders and work their jobs.

    It runs on a throwaway PostgreSQL, or in a scratch database on the server that
    SQLA_QUEUE_DATABASE_URL names, and leaves nothing behind.

    \b
    Examples:
      sqla-queue demo
      sqla-queue demo --dashboard
    """
    if port is not None and not dashboard:
        raise click.UsageError("--port goes with --dashboard")
    # Some of the shop's jobs fail on purpose. The demo shows their errors, so the log need not.
    logging.getLogger("sqla_queue").addHandler(logging.NullHandler())
    if dashboard:
        _serve_dashboard(port or 0)
    else:
        _give_tour()


def _give_tour() -> None:
    from sqla_queue.demo.tour import Tour

    with _shop() as shop:
        Tour(shop, terminal.console()).run()
    click.echo("\nTo watch the shop in a browser: sqla-queue demo --dashboard")


def _serve_dashboard(port: int) -> None:
    from sqla_queue.dashboard import serve
    from sqla_queue.demo.traffic import live_traffic

    with _shop() as shop, live_traffic(shop):
        say("The shop is open, and a worker is at its jobs. Ctrl-C closes it.")
        serve([shop.jobs], host="127.0.0.1", port=port)


@contextmanager
def _shop() -> Iterator[ModuleType]:
    from sqla_queue.demo.shop import open_shop

    with ExitStack() as stack:
        with terminal.console().status("Starting PostgreSQL and migrating the shop"):
            shop = stack.enter_context(open_shop())
        yield shop
