"""The service for slow, rare work, on a connection that nothing urgent shares."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from weakref import WeakKeyDictionary

from sqlalchemy.exc import DBAPIError

from sqla_queue.maintenance import history, live_table
from sqla_queue.maintenance.maintainer import PURPOSE, Maintainer, Report
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.service import Service, logger
from sqla_queue.worker.tenants.rota import Rota
from sqla_queue.worker.tenants.rounds import Rounds

_ANALYZE_EVERY = 5.0
_ROUND_EVERY = 60.0
_BETWEEN_BATCHES = 0.1
_SWEEP_SPACING = 100
"""Behind an old snapshot a sweep passes the entries of all finished jobs, so sweeps are spaced in
proportion to their cost."""
_STOP_TIMEOUT = 0.5


def maintain(maintainer: Maintainer) -> Report:
    """Do at once, and to the end, all the maintenance that a worker spreads over time."""
    history.keep_partitions(maintainer)
    while history.delete_expired_rows(maintainer):
        pass
    while live_table.send_missed_signals(maintainer):
        pass
    live_table.forget_unneeded(maintainer)
    live_table.analyze(maintainer)
    live_table.shrink(maintainer)
    live_table.rebuild_indexes(maintainer)
    live_table.sample(maintainer)
    return maintainer.report


class Maintenance(Service):
    name = PURPOSE

    def __init__(self, definitions: Sequence[QueueDefinition], rotas: Sequence[Rota]) -> None:
        super().__init__([each.binds.engine for each in definitions])
        self._maintainers = [self._maintainer(each) for each in definitions if not each.tenancy]
        self._rounds = [
            Rounds(rota, self.databases[rota.definition.binds.engine], self._sleep)
            for rota in rotas
        ]
        self._due_at: WeakKeyDictionary[Maintainer, float] = WeakKeyDictionary()
        self._sweep_at: WeakKeyDictionary[Maintainer, float] = WeakKeyDictionary()
        self._step_at = 0.0
        self._deleting: set[Maintainer] = set()
        self._refusals: set[str] = set()

    def prepare(self) -> None:
        # Jobs can finish without the current partition, and the first step tries again to make it.
        with suppress(DBAPIError, OSError):
            for maintainer in self._maintainers:
                history.cover_now(maintainer)

    def step(self) -> float:
        if time.monotonic() >= self._step_at:
            has_more = sum(map(self._visit, self._maintainers))
            pause = _BETWEEN_BATCHES if has_more else _ANALYZE_EVERY * random.uniform(0.8, 1)
            self._step_at = time.monotonic() + pause
        pauses = [rounds.step(self._visit) for rounds in self._rounds]
        return min([self._step_at - time.monotonic(), *pauses])

    def stop(self) -> None:
        """Stop, even in the middle of a long statement such as an index rebuild.

        Cancelling the statement lets the service drop the unfinished index, so that is tried first.
        Its connections are cut only if it still does not stop.
        """
        self.ask_to_stop()
        maintainers = self._maintainers + [m for each in self._rounds for m in each.maintainers]
        for maintainer in maintainers:
            maintainer.is_stopping = True
        for hurry in (
            Maintainer.cancel,
            Maintainer.cancel,
            Maintainer.cancel,
            Maintainer.interrupt,
        ):
            if not wait([self.ended], _STOP_TIMEOUT).done:
                for maintainer in maintainers:
                    hurry(maintainer)
        super().stop()

    def _maintainer(self, definition: QueueDefinition) -> Maintainer:
        engine = definition.binds.engine
        return Maintainer(engine, self.databases[engine], definition.columns)

    def _visit(self, maintainer: Maintainer, schema: str | None = None) -> bool:
        """Return whether there are more expired rows to delete."""
        self._maintain(maintainer)
        self._log(maintainer, "" if schema is None else f"In {schema}: ")
        return maintainer in self._deleting

    def _maintain(self, maintainer: Maintainer) -> None:
        is_due = self._due_at.get(maintainer, 0) <= time.monotonic()
        if is_due:
            history.keep_partitions(maintainer)
            live_table.sample(maintainer)
            live_table.forget_unneeded(maintainer)
        if is_due or maintainer in self._deleting:
            self._deleting.discard(maintainer)
            if history.delete_expired_rows(maintainer):
                self._deleting.add(maintainer)
        if not self._is_stopping:
            self._sweep(maintainer)
            live_table.analyze(maintainer)
        if is_due and not self._is_stopping:
            live_table.shrink(maintainer)
            live_table.rebuild_indexes(maintainer)
            pause = 2 * _ANALYZE_EVERY if maintainer.report.put_off else _ROUND_EVERY
            self._due_at[maintainer] = time.monotonic() + pause - _ANALYZE_EVERY

    def _sweep(self, maintainer: Maintainer) -> None:
        if (began := time.monotonic()) >= self._sweep_at.get(maintainer, 0):
            live_table.send_missed_signals(maintainer)
            self._sweep_at[maintainer] = began + _SWEEP_SPACING * (time.monotonic() - began)

    def _log(self, maintainer: Maintainer, where: str) -> None:
        report, maintainer.report = maintainer.report, Report()
        for line in report.done:
            logger.info("%s%s", where, line)
        for line in report.put_off:
            logger.debug("%s%s", where, line)
        for line in dict.fromkeys(report.refused):
            if line not in self._refusals:
                self._refusals.add(line)
                logger.warning(
                    "%s%s. Jobs still run; see `sqla-queue maintain --help`", where, line
                )
