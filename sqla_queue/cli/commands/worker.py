"""`sqla-queue worker`."""

import logging

import click

from sqla_queue.cli.application import load_queues, names_argument
from sqla_queue.cli.parameters import DURATION, POSITIVE_DURATION
from sqla_queue.worker.settings import DEFAULT_CONCURRENCY, DEFAULT_GRACE, DEFAULT_LEASE
from sqla_queue.worker.worker import Worker


@click.command("worker")
@names_argument
@click.option("--queue", "-q", "queues", multiple=True, help="Work only this queue. Repeatable.")
@click.option("--concurrency", "-c", type=click.IntRange(1), default=DEFAULT_CONCURRENCY)
@click.option("--lease", type=POSITIVE_DURATION, default=DEFAULT_LEASE)
@click.option("--grace", type=DURATION, default=DEFAULT_GRACE)
@click.option("--burst", is_flag=True, help="Exit once nothing is due or running.")
def command(
    names: tuple[str, ...],
    queues: tuple[str, ...],
    concurrency: int,
    lease: float,
    grace: float,
    burst: bool,
) -> None:
    """Run jobs until stopped."""
    sources = load_queues(names)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("sqla_queue").setLevel(logging.INFO)
    Worker(
        *sources, queues=queues, concurrency=concurrency, lease=lease, grace=grace, burst=burst
    ).run()
