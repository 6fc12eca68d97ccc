"""The service for slow, rare work, on a connection that nothing urgent shares."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from sqla_queue.worker import history_care, table_care
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.rounds import PURPOSE, Report, Round
from sqla_queue.worker.service import Service, logger

GLANCE_EVERY = 5.0
ROUND_EVERY = 60.0
_BETWEEN_BATCHES = 0.1
_STOP_PATIENCE = 0.5


def maintain(round_: Round) -> Report:
    """Everything that a worker would do in time, now and to the end."""
    history_care.keep_partitions(round_)
    while history_care.delete_expired_rows(round_):
        pass
    table_care.analyze(round_)
    table_care.shrink(round_)
    table_care.rebuild_indexes(round_)
    table_care.sample(round_)
    return round_.report


class Maintenance(Service):
    name = PURPOSE

    def __init__(self, definitions: Sequence[QueueDefinition]) -> None:
        super().__init__([each.binds.engine for each in definitions])
        self._rounds = [
            Round(each.binds.engine, self.links[each.binds.engine], each.columns)
            for each in definitions
        ]
        self._due_at = dict.fromkeys(self._rounds, 0.0)
        self._deleting: set[Round] = set()
        self._refusals: set[str] = set()

    def prepare(self) -> None:
        # Jobs finish without it, and the first step tries again.
        with suppress(DBAPIError, OSError):
            for round_ in self._rounds:
                history_care.cover_now(round_)

    def step(self) -> float:
        for round_ in self._rounds:
            self._tend(round_)
            self._log(round_)
        return _BETWEEN_BATCHES if self._deleting else GLANCE_EVERY * random.uniform(0.8, 1)

    def stop(self) -> None:
        """A cancelled rebuild tidies up after itself. Only if that drags on is it cut short."""
        self.ask_to_stop()
        for round_ in self._rounds:
            round_.is_stopping = True
        for hurry in (Round.cancel, Round.cancel, Round.cancel, Round.interrupt):
            if not wait([self.ended], _STOP_PATIENCE).done:
                for round_ in self._rounds:
                    hurry(round_)
        super().stop()

    def _tend(self, round_: Round) -> None:
        is_due = self._due_at[round_] <= time.monotonic()
        if is_due:
            history_care.keep_partitions(round_)
            table_care.sample(round_)
        if is_due or round_ in self._deleting:
            self._deleting.discard(round_)
            if history_care.delete_expired_rows(round_):
                self._deleting.add(round_)
        if not self._is_stopping:
            table_care.analyze(round_)
        if is_due and not self._is_stopping:
            table_care.shrink(round_)
            table_care.rebuild_indexes(round_)
            pause = 2 * GLANCE_EVERY if round_.report.put_off else ROUND_EVERY
            self._due_at[round_] = time.monotonic() + pause - GLANCE_EVERY

    def _log(self, round_: Round) -> None:
        report, round_.report = round_.report, Report()
        for line in report.done:
            logger.info("%s", line)
        for line in report.put_off:
            logger.debug("%s", line)
        for line in dict.fromkeys(report.refused):
            if line not in self._refusals:
                self._refusals.add(line)
                logger.warning("%s. Jobs still run; see `sqla-queue maintain --help`", line)
