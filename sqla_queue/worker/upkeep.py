"""The service for quick, regular work: reclaiming leases, showing presence, and queues' chores."""

import time
from dataclasses import dataclass
from functools import partial

from sqlalchemy import func, select

from sqla_queue.connections.link import Link
from sqla_queue.operations import outcomes, presence
from sqla_queue.operations.announce import announce_on
from sqla_queue.operations.verify import verify_schema
from sqla_queue.sql.requeue import RECLAIM_BATCH
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.definition import Chore
from sqla_queue.worker.feed import Feed
from sqla_queue.worker.service import Service, logger
from sqla_queue.worker.settings import WorkerSettings


@dataclass
class _Scheduled:
    chore: Chore
    link: Link
    due_at: float = 0.0


class Upkeep(Service):
    name = "upkeep"

    def __init__(self, claimer: Claimer, settings: WorkerSettings) -> None:
        super().__init__(claimer.links)
        self._claimer = claimer
        self._settings = settings
        self.search_paths: dict[Feed, str] = {}
        self._chores: list[_Scheduled] = []
        for feed in claimer.feeds:
            own = (self._show_presence, self._reclaim, _tidy_registry)
            chores: list[Chore] = [partial(chore, feed) for chore in own]
            for chore in chores + feed.definition.chores:
                self._chores.append(_Scheduled(chore, self._link(feed)))

    def prepare(self) -> None:
        for feed in self._claimer.feeds:
            with self._link(feed).statement() as connection:
                verify_schema(connection, feed.columns)
                search_path = select(func.current_setting("search_path"))
                self.search_paths[feed] = connection.execute(search_path).scalar_one()
        self.step()

    def step(self) -> float:
        # The longest overdue goes first, so one that keeps failing doesn't starve the others.
        for each in sorted(self._chores, key=lambda each: each.due_at):
            if each.due_at <= (now := time.monotonic()):
                each.due_at = now
                each.due_at += each.chore(each.link)
        return min(each.due_at for each in self._chores) - time.monotonic()

    def finish(self) -> None:
        for feed in self._claimer.feeds:
            try:
                with self._link(feed).statement() as connection:
                    presence.leave(connection, feed.columns, self._settings.name)
            except Exception as error:
                logger.warning("Could not sign off from the registry: %s", error)

    def _link(self, feed: Feed) -> Link:
        return self.links[feed.definition.binds.engine]

    def _reclaim(self, feed: Feed, link: Link) -> float:
        with link.transaction() as connection:
            if reclaimed := outcomes.reclaim(connection, feed.columns):
                announce_on(connection, feed.columns)
        if reclaimed:
            logger.warning("Took back %d jobs whose lease ran out", len(reclaimed))
            self._claimer.hint(feed)
        return 0.0 if len(reclaimed) == RECLAIM_BATCH else min(1.0, self._settings.lease / 3)

    def _show_presence(self, feed: Feed, link: Link) -> float:
        settings, claimer = self._settings, self._claimer
        report = presence.Report(
            queues=list(settings.queues),
            tasks=sorted(feed.definition.handlers),
            concurrency=settings.concurrency,
            lease=settings.lease,
            running=claimer.running,
            jobs_ended=claimer.jobs_ended,
            stalled_for=time.monotonic() - claimer.stepped_at,
        )
        with link.statement() as connection:
            presence.report(connection, feed.columns, settings.name, report)
        return min(presence.REPORT_EVERY, settings.lease / 3)


def _tidy_registry(feed: Feed, link: Link) -> float:
    with link.statement() as connection:
        presence.tidy(connection, feed.columns)
    return 60.0
