"""The service that does a worker's share of what all workers do together, as regular chores."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sqla_queue.connections.retrying import brief, is_transient, reconnecting
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.connections.stalls import StallWatch
from sqla_queue.connections.tracking import application_name
from sqla_queue.db import backends
from sqla_queue.db.schema_check import verify_schema
from sqla_queue.handling.environment import Activity
from sqla_queue.handling.self_blocking import SelfBlockWatch
from sqla_queue.jobs import limits, presence, progress
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.definition import PeriodicCall
from sqla_queue.worker.reclaimer import Reclaimer
from sqla_queue.worker.service import Service, logger
from sqla_queue.worker.settings import WorkerSettings

_LISTENERS = ("sqla_queue listener", "sqla_queue events")
_DEAF_AFTER = 60.0
_WARN_EVERY = 60.0
_BURST_PATIENCE = 10.0


@dataclass
class _Scheduled:
    chore: PeriodicCall
    link: ServiceConnection
    due_at: float = 0.0


class Coordinator(Service):
    name = "coordinator"

    def __init__(
        self,
        claimer: Claimer,
        settings: WorkerSettings,
        activity: Activity,
        problems: Callable[[], list[str]],
        on_unreachable: Callable[[], None],
    ) -> None:
        super().__init__(claimer.links)
        self._problems = problems
        self._warn_at = 0.0
        self._on_unreachable = on_unreachable
        self.stall_watches = {engine: StallWatch() for engine in self.links}
        self._claimer = claimer
        self._settings = settings
        self._chores = [
            _Scheduled(chore, self._link(feed))
            for feed in claimer.feeds
            for chore in self._chores_of(feed)
        ]
        for engine, watch in self.stall_watches.items():
            self._chores.append(_Scheduled(watch, self.links[engine]))
            self._chores.append(_Scheduled(SelfBlockWatch(activity), self.links[engine]))

    def prepare(self) -> None:
        """Wait for the server, unless it refuses the login or the schema is wrong."""
        give_up_at = time.monotonic() + (_BURST_PATIENCE if self._settings.burst else math.inf)

        def is_worth_waiting(error: BaseException) -> bool:
            if not is_transient(error):
                return False
            self.trouble = brief(error)
            self._on_unreachable()
            return True

        def is_over() -> bool:
            return self._is_stopping or time.monotonic() > give_up_at

        reconnecting("first connection", is_over, when=is_worth_waiting)(self._begin)
        self.trouble = None

    def _begin(self) -> None:
        for feed in self._claimer.feeds:
            with self._link(feed).statement() as connection:
                verify_schema(connection, feed.columns)
        self.step()

    def step(self) -> float:
        # The longest overdue goes first, so one that keeps failing doesn't starve the others.
        for each in sorted(self._chores, key=lambda each: each.due_at):
            if each.due_at <= (now := time.monotonic()):
                each.due_at = now
                each.due_at = each.chore(each.link) + time.monotonic()
        return min(each.due_at for each in self._chores) - time.monotonic()

    def finish(self) -> None:
        try:
            for feed in self._claimer.feeds:
                with self._link(feed).statement() as connection:
                    presence.leave(connection, feed.columns, self._settings.name)
        except Exception as error:
            logger.warning("Could not sign off from the registry: %s", brief(error))

    def _chores_of(self, feed: Consumer) -> list[PeriodicCall]:
        return [
            partial(self._show_presence, feed),
            Reclaimer(feed.columns, self._settings.lease, partial(self._claimer.hint, feed)),
            partial(_end_abandoned_transactions, feed.columns),
            partial(_tidy, feed.columns),
            *feed.definition.chores,
            *feed.definition.crons.values(),
        ]

    def _link(self, feed: Consumer) -> ServiceConnection:
        return self.links[feed.definition.binds.engine]

    def _show_presence(self, feed: Consumer, link: ServiceConnection) -> float:
        settings, claimer = self._settings, self._claimer
        report = presence.Report(
            queues=list(settings.queues),
            tasks=sorted(feed.definition.handlers),
            concurrency=settings.concurrency,
            lease=settings.lease,
            running=claimer.running,
            jobs_ended=claimer.jobs_ended,
            problems=self._problems(),
            application_name=application_name(),
        )
        if report.problems and time.monotonic() > self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY
            logger.warning(
                "Worker %s is not healthy: %s", settings.name, "; ".join(report.problems)
            )
        with link.statement() as connection:
            presence.report(connection, feed.columns, settings.name, report)
        return min(presence.REPORT_EVERY, settings.lease / 3)


def _end_abandoned_transactions(c: QueueColumns, link: ServiceConnection) -> float:
    with link.statement() as connection:
        if ended := presence.end_abandoned_transactions(connection, c):
            logger.warning("Ended transactions that a silent worker had left open: %d", ended)
    return 2.0


def _tidy(c: QueueColumns, link: ServiceConnection) -> float:
    with link.statement() as connection:
        presence.forget_dead(connection, c)
        progress.forget_finished(connection, c)
        limits.forget_expired(connection, c)
        for name in _LISTENERS:
            backends.end_deaf_listeners(connection, name, _DEAF_AFTER)
    return 60.0
