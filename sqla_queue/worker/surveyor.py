"""Finding out which lanes of a queue have jobs for this worker.

A survey also deals with what it finds in the way: it releases waiting jobs that have been
signalled, and relabels jobs that are in the wrong lane.
"""

import time

from sqlalchemy import Update

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.precompiled import fetch
from sqla_queue.jobs.labels import RELABEL_BATCH
from sqla_queue.schema.columns import Key
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.fairness import Lane, Lanes
from sqla_queue.worker.limits import Limits
from sqla_queue.worker.pacing import FIRST_POLL, Pacing
from sqla_queue.worker.releaser import Releaser
from sqla_queue.worker.statements import Surveyed, WorkStatements, lane_parameters

_LONGEST_PASSED_OVER = 2.0


class Surveyor:
    def __init__(
        self,
        definition: QueueDefinition,
        statements: WorkStatements,
        limits: Limits,
        database: ServiceConnection,
    ) -> None:
        self._definition = definition
        c = definition.columns
        # Only job tables have unique keys.
        self._job_columns = c.as_jobs
        self._statements = statements
        self._limits = limits
        self._database = database
        self.lanes = Lanes(definition.aging)
        self.pacing = Pacing()
        self.has_waiting_lanes = False
        """Whether due jobs are held back by a limit, or have yet to be relabelled or released."""
        self._is_fruitless = False
        self._releaser = Releaser(c, database)
        self._passed_over: dict[tuple[int, Key], float] = {}
        self._surveyed: dict[Lane, Key] = {}

    @property
    def due_at(self) -> float:
        return self.pacing.next_survey(has_lanes=bool(self.lanes))

    @property
    def found_nothing(self) -> bool:
        """Whether a survey has found nothing due, with no claimed job and no hint since."""
        is_unsure = self.lanes or self.has_waiting_lanes or self.pacing.is_hinted
        return self._is_fruitless and not is_unsure

    def survey(self) -> None:
        self.pacing.starting()
        self._is_fruitless = self.has_waiting_lanes = False
        try:
            rows = self._fetch()
            if has_released := rows[0].has_signals and self._releaser.release():
                rows = self._fetch()
            # Signals remain if there was more than one batch, or another worker is taking them.
            if rows[0].has_signals:
                self._wait_for(self._releaser.next_try(has_released=has_released))
            self._take_in(rows)
        except BaseException:
            self.pacing.hint()
            raise
        self._is_fruitless = True

    def claimed(self, lanes: list[Lane], taken: list[int], limit: int) -> None:
        for lane in lanes:
            if not lane.take:
                self._wait_for(self._limits.rests_until(lane))
        has_run_dry = self.lanes.advance(lanes, taken, limit)
        if any(taken):
            self._is_fruitless = False
            self.pacing.claimed()
        # The lane that ran dry may have new jobs. Survey soon, so that lower lanes do not overtake
        # it.
        if has_run_dry and self.lanes:
            self.pacing.expect(time.monotonic())

    def _fetch(self) -> list[Surveyed]:
        with self._database.statement() as connection:
            started = time.monotonic()
            rows = fetch(connection, self._statements.survey, self._releaser.parameters)
        self.pacing.surveyed(started, time.monotonic())
        return list(map(Surveyed.from_row, rows))

    def _take_in(self, rows: list[Surveyed]) -> None:
        now, clock = rows[0].now, time.monotonic()
        ready, mislabelled = [], []
        for row in rows:
            if row.due is None:
                continue
            if row.due > now:
                self.pacing.expect(clock + row.due - now)
            elif row.is_mislabelled:
                mislabelled.append(self._lane(row))
            elif (until := self._limits.rests_until(lane := self._lane(row))) > clock:
                self._wait_for(until)
            else:
                ready.append(lane)
        self.lanes.replace(ready, now)
        if locked := self._with_locked_head(ready, clock):
            self._update(self._statements.free_unique_keys, locked)
        if mislabelled:
            has_moved = self._update(self._statements.relabel, mislabelled)
            self._wait_for(clock + (0 if has_moved else FIRST_POLL))

    def _with_locked_head(self, lanes: list[Lane], clock: float) -> list[Lane]:
        """Return the lanes whose first job claims have long been skipping because it is locked."""
        if self._job_columns is None:
            return []
        read = [(lane.id, head) for lane, head in self._surveyed.items() if lane.was_read]
        since = dict.fromkeys(read, clock) | self._passed_over
        self._surveyed = {lane: lane.key for lane in lanes}
        self._passed_over, locked = {}, []
        for lane in lanes:
            if (head := (lane.id, lane.key)) not in since:
                continue
            if clock - since[head] > _LONGEST_PASSED_OVER:
                locked.append(lane)
            else:
                self._passed_over[head] = since[head]
                self.pacing.expect(since[head] + _LONGEST_PASSED_OVER)
        return locked

    def _update(self, statement: Update, lanes: list[Lane]) -> bool:
        parameters = lane_parameters(self._definition.columns, lanes, take=RELABEL_BATCH)
        with self._database.statement() as connection:
            return bool(connection.execute(statement, parameters).rowcount)

    def _wait_for(self, moment: float) -> None:
        self.has_waiting_lanes = True
        self.pacing.expect(moment)

    def _lane(self, row: Surveyed) -> Lane:
        place = (row.lane_id, row.queue, row.priority, row.due, row.key)
        return Lane(*place, self._definition.handlers[row.task], row.limit_key)
