"""`sqla-queue worker`."""

import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.application import load_queues, names_argument
from sqla_queue.cli.parameters import DURATION, POSITIVE_DURATION
from sqla_queue.cli.spelling import typo_warning
from sqla_queue.monitoring.formatting import printable
from sqla_queue.monitoring.named_queues import declared_queues
from sqla_queue.passwords import without_passwords
from sqla_queue.processes.reloading import run_reloading
from sqla_queue.processes.sidecar import serve_if_sidecar, with_sidecar
from sqla_queue.processes.watched_worker import Recycling, SupervisedWorker
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import (
    DEFAULT_CONCURRENCY,
    DEFAULT_GRACE,
    DEFAULT_LEASE,
    DEFAULT_PAYLOAD_BUDGET,
    WorkerOptions,
    WorkerSettings,
)
from sqla_queue.worker.worker import Worker

_LISTEN_URL = "SQLA_QUEUE_LISTEN_URL"
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmg])i?b?|(b))?", re.IGNORECASE)
_SHIFTS = {"b": 0, "k": 10, "m": 20, "g": 30}


def _size(_: object, __: object, typed: str | None) -> int | None:
    """Bytes. A bare number counts megabytes."""
    if typed is None:
        return None
    found = _SIZE.fullmatch(typed.strip())
    if not found or not float(found[1]):
        raise click.BadParameter(f"{typed!r} is not a size such as 512MB or 2GB")
    return round(float(found[1]) * (1 << _SHIFTS[(found[2] or found[3] or "m").lower()]))


def _queue_names(_: object, __: object, typed: Sequence[str]) -> list[str]:
    """ "mail,reports" may be a list of two queues or the name of one, so the worker takes both."""
    parts = [part.strip() for name in typed for part in name.split(",") if part.strip()]
    return list(dict.fromkeys([*parts, *typed]))


@click.command("worker", context_settings={"show_default": True})
@names_argument
@click.option(
    "--queue",
    "-q",
    "queues",
    multiple=True,
    metavar="NAME",
    callback=_queue_names,
    help="Work only this queue. Repeatable.",
)
@click.option(
    "--schema",
    "schemas",
    multiple=True,
    metavar="NAME",
    help="For a queue with schemas=: serve only this tenant. Repeatable.",
)
@click.option(
    "--concurrency",
    "-c",
    type=click.IntRange(1),
    default=DEFAULT_CONCURRENCY,
    metavar="N",
    help="The most jobs in flight in one process.",
)
@click.option(
    "--processes",
    "-p",
    type=click.IntRange(1),
    metavar="N",
    help="Run N workers under a supervisor, which restarts them and enforces timeouts.",
)
@click.option(
    "--lease",
    type=POSITIVE_DURATION,
    default=DEFAULT_LEASE,
    help="How long after a worker's death its jobs are run again.",
)
@click.option(
    "--grace",
    type=DURATION,
    default=DEFAULT_GRACE,
    help="How long running jobs get to finish after SIGTERM or Ctrl-C.",
)
@click.option(
    "--payload-budget",
    metavar="SIZE",
    default=f"{DEFAULT_PAYLOAD_BUDGET >> 20}MB",
    callback=_size,
    help="Claim no more while the payloads in flight in one process add up to this.",
)
@click.option("--burst", is_flag=True, help="Exit once nothing is due or running.")
@click.option(
    "--max-jobs", type=click.IntRange(1), metavar="N", help="Replace a process after N jobs."
)
@click.option(
    "--max-memory",
    metavar="SIZE",
    callback=_size,
    help="Replace a process that outgrows this, as in 512MB.",
)
@click.option(
    "--listen-url",
    metavar="URL",
    envvar=_LISTEN_URL,
    show_envvar=True,
    help="Behind a transaction pooler: an address where LISTEN works, for instant wake-ups.",
)
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve the Prometheus metrics of all this worker's processes.",
)
@click.option("--metrics-host", default="127.0.0.1", metavar="HOST", help="Serve them here.")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@click.pass_context
def worker_command(
    ctx: click.Context,
    /,
    names: tuple[str, ...],
    processes: int | None,
    max_jobs: int | None,
    max_memory: int | None,
    metrics_port: int | None,
    metrics_host: str,
    reload: bool,
    log_level: str,
    **given: Any,
) -> None:
    """Run jobs until stopped.

    SIGTERM or Ctrl-C lets running jobs finish. A second one hands them back at once.

    \b
    Examples:
      sqla-queue worker shop:jobs
      sqla-queue worker shop:jobs --queue mail --processes 4
      sqla-queue worker shop:jobs --reload
    """
    options = cast(WorkerOptions, given)
    settings = WorkerSettings.of(options)
    if reload:
        announce = partial(click.echo, "The code has changed: restarting", err=True)
        run_reloading(_own_command(ctx), settings.grace, announce)
        return
    is_supervised = bool(processes or max_jobs or max_memory)
    if is_supervised and sys.platform == "win32":
        raise click.UsageError("Windows has no supervisor: start several workers instead")
    # No job is claimed yet, so SIGTERM can simply exit. The worker sets its own handler later.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if metrics_port is not None:
        # Imported here, so that a worker without the option needs no prometheus extra.
        from sqla_queue.monitoring import worker_metrics

        worker_metrics.share_with_supervisor()
    sources = load_queues(names)
    _set_up_logging(log_level)
    serve_if_sidecar(sources, options)
    _log_typos(sources, settings.queues)
    with ExitStack() as stack:
        if not is_supervised:
            if sys.platform == "win32":
                worker = Worker(*sources, **options)
            else:
                worker = stack.enter_context(with_sidecar(sources, options, _own_command(ctx)))
            if metrics_port is not None:
                stack.enter_context(worker_metrics.serving_own(sources, metrics_host, metrics_port))
            worker.run()
            return

        from sqla_queue.processes.child import channel_to_supervisor  # needs POSIX
        from sqla_queue.processes.supervisor import Supervisor

        if channel := channel_to_supervisor():
            if metrics_port is not None:
                worker_metrics.count_attempts(sources)
            SupervisedWorker(sources, options, channel, Recycling(max_jobs, max_memory)).run()
        else:
            if metrics_port is not None:
                stack.enter_context(worker_metrics.serving_children(metrics_host, metrics_port))
            Supervisor(sources, settings, _own_command(ctx), processes or 1).run()


def _log_typos(sources: Sequence[BaseQueue], named_queues: Sequence[str]) -> None:
    """A worker on a mistyped queue would sit idle, and look healthy."""
    declared = {name for source in sources for name in declared_queues(source)}
    for name in set(named_queues) - declared:
        message = typo_warning("queue", name, declared.difference(named_queues))
        # The parts of "mail,reports" are checked one by one, so the whole needs no warning.
        if message and "," not in name:
            logger.warning("%s", message)


def _own_command(ctx: click.Context) -> list[str]:
    """The command line that starts this worker again in a child process, without --reload.

    The listen URL may hold a password, so it goes through the environment, where `ps` does not show
    it.
    """
    values = dict(ctx.params, reload=None, listen_url=None)
    if url := ctx.params["listen_url"]:
        os.environ[_LISTEN_URL] = url
    words = [sys.executable, "-P", "-c", "from sqla_queue.cli import main; main()", "worker"]
    for option in ctx.command.params:
        value = values.get(option.name or "")
        if isinstance(option, click.Option) and value is not None and value is not False:
            if option.callback is _size:
                value = f"{value}B"
            for each in value if option.multiple else [value]:
                words.append(option.opts[0] if option.is_flag else f"{option.opts[0]}={each}")
    return [*words, "--", *ctx.params["names"]]


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(without_passwords(super().format(record)), multiline=True)


def _set_up_logging(level: str) -> None:
    """An application that has set logging up itself keeps its handlers and its format."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
    logging.basicConfig(handlers=[handler], level=level.upper())
    ours = logging.getLogger("sqla_queue")
    if level != "info" or ours.level == logging.NOTSET:
        ours.setLevel(level.upper())
