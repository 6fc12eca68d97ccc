"""`sqla-queue health`, for liveness probes."""

import socket
import sys
from contextlib import closing
from functools import partial
from itertools import groupby

import click
from sqlalchemy.exc import DBAPIError

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.application import whole_queues_argument
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.parameters import json_option
from sqla_queue.connections.service_connection import ServiceConnection, run_blocking
from sqla_queue.db.sqlstate import is_about_a_table
from sqla_queue.jobs import presence
from sqla_queue.jobs.presence import WorkerRecord
from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.tenants import has_schemas, label_of, latest_reports


@click.command("health")
@whole_queues_argument
@click.option("--host", metavar="NAME", help="Check the workers on this host, not on our own.")
@click.option("--any-host", is_flag=True, help="Pass if any one worker, anywhere, is healthy.")
@json_option
def health_command(
    queues: list[BaseQueue], host: str | None, any_host: bool, as_json: bool
) -> None:
    """Exit with 0 if this host's workers are making progress, and with 1 if not.

    \b
    Examples:
      sqla-queue health shop:jobs
      sqla-queue health shop:jobs --any-host --json
    """
    if host and any_host:
        raise click.UsageError("Give --host or --any-host, not both")
    host = None if any_host else (host or socket.gethostname()).strip()
    problems, names = [], set()
    for table, alike in groupby(queues, partial(label_of, with_schema=False)):
        reports = [each for queue in alike for each in _workers(queue)]
        workers = [each for each in latest_reports(reports) if _is_on(each, host)]
        names |= {each.name for each in workers if each.is_alive}
        problems += _problems(workers, table, host)
    if as_json:
        print_json({"healthy": not problems, "workers": sorted(names), "problems": problems})
    elif problems:
        for problem in problems:
            say(f"Unhealthy: {problem}")
    else:
        say(f"Healthy: {counted(len(names), 'worker')}")
    sys.exit(1 if problems else 0)


def _workers(queue: BaseQueue) -> list[WorkerRecord]:
    """A probe must not hang, so this reads on a connection where every wait has a deadline."""
    definition, found = queue._definition, []
    engine = definition.binds.engine

    def read() -> None:
        with closing(ServiceConnection(engine, "health")) as database:
            parts = [definition]
            if has_schemas(queue):
                parts = [definition.in_schema(name) for name in definition.list_schemas(database)]
            for part in parts:
                try:
                    with part.reach(database).statement() as connection:
                        found.extend(presence.workers(connection, definition.columns))
                except DBAPIError as error:  # workers skip such a tenant too
                    if not (has_schemas(queue) and is_about_a_table(error)):
                        raise

    run_blocking(read, with_async_driver=engine.dialect.is_async)
    return found


def _is_on(worker: WorkerRecord, host: str | None) -> bool:
    return host is None or worker.host.lower() == host.lower()


def _problems(workers: list[WorkerRecord], table: str, host: str | None) -> list[str]:
    alive = [each for each in workers if each.is_alive]
    if not alive:
        state = "has gone silent" if workers else "is running"
        subject = "every worker" if workers else "no worker"
        return [f"{subject} of {table}{f' on {host}' if host else ''} {state}"]
    if host is None and not all(each.problems for each in alive):
        return []
    return [f"worker {each.name}: {problem}" for each in alive for problem in each.problems]
