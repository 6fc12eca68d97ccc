"""Finding out which lanes of a queue have jobs for this worker.

A survey also deals with what it finds in the way: it releases waiting jobs that have been
signalled, relabels jobs that are in the wrong lane, and frees unique jobs that stay locked.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from sqla_queue.connections.retrying import brief
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.precompiled import fetch
from sqla_queue.jobs.relabelling import RELABEL_BATCH
from sqla_queue.worker.background import Work
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.fairness import Lane, Lanes
from sqla_queue.worker.late_commits import LateCommits
from sqla_queue.worker.limits import Limits
from sqla_queue.worker.locked_unique import LONGEST_LOCKED, LockedUniqueJobs
from sqla_queue.worker.lookback import Depth, Lookback
from sqla_queue.worker.marks import Marks
from sqla_queue.worker.pacing import FIRST_POLL, Pacing
from sqla_queue.worker.passing_over import PassingOver
from sqla_queue.worker.releaser import Releaser
from sqla_queue.worker.router import Router, needs_routing
from sqla_queue.worker.service import logger
from sqla_queue.worker.statements import WorkStatements, lane_parameters
from sqla_queue.worker.survey import Surveyed

_LONGEST_INLINE = 0.02
"""A survey that looks back, and takes more seconds than this, is left to the sweeper."""


class Surveyor:
    def __init__(
        self,
        definition: QueueDefinition,
        statements: WorkStatements,
        limits: Limits,
        database: ServiceConnection,
        offer_to_sweeper: Callable[[Work], bool],
        releaser: Releaser,
        passing_over: PassingOver,
        pacing: Pacing,
    ) -> None:
        self._definition = definition
        self._statements = statements
        self._limits = limits
        self._passing_over = passing_over
        self._database = database
        self._offer_to_sweeper = offer_to_sweeper
        self.lanes = Lanes(definition.aging)
        self.pacing = pacing
        self.has_waiting_lanes = False
        """Whether due jobs are held back by a limit, or have yet to be relabelled or released."""
        self._is_fruitless = self._is_from_start = False
        self._releaser = releaser
        self._marks, self._lookback, self._late_commits = Marks(), Lookback(), LateCommits()
        self._swept: deque[list[Surveyed]] = deque()
        jobs = definition.columns.as_jobs
        self._router = Router(jobs, definition, statements.queues) if jobs else None
        self._locked_unique_jobs = (
            LockedUniqueJobs(jobs, database, passing_over.refused.key_freeing) if jobs else None
        )

    @property
    def due_at(self) -> float:
        return self.pacing.next_survey(has_lanes=bool(self.lanes))

    @property
    def found_nothing(self) -> bool:
        """Whether a survey has found nothing due, with no claimed job and no hint since."""
        is_unsure = self.lanes or self.has_waiting_lanes or self.pacing.is_hinted
        return self._is_fruitless and not is_unsure

    def start_over(self) -> None:
        """Ask for a survey that reads every lane from its start, whatever that costs."""
        self._is_from_start = True
        self.pacing.hint()

    def survey(self) -> None:
        self.pacing.starting()
        self._is_fruitless = self.has_waiting_lanes = False
        try:
            rows = self._fetch()
            if has_released := rows[0].has_signals and self._release(rows):
                rows = self._fetch()
            # Signals remain if there was more than one batch, or another worker is taking them.
            if rows[0].has_signals:
                self._wait_for(self._releaser.next_try(has_released=has_released))
            self.pacing.expect(self._releaser.retry_at)
            # Nothing is claimed before a second look, as a routed job may be the most urgent.
            if self._route(rows):
                rows = self._fetch()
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
        if self.lanes:
            self._releaser.keep_up()
        # The lane that ran dry may have new jobs. Survey soon, before lower lanes overtake it.
        if has_run_dry and self.lanes:
            self.pacing.expect(time.monotonic())

    def _release(self, rows: list[Surveyed]) -> bool:
        """Large batches are left to the completer, if the claimer has jobs to claim meanwhile."""
        ready = (row for row in rows if row.due is not None and row.due <= row.now)
        if any(ready) and self._releaser.keep_up():
            return False
        return self._releaser.release()

    def _fetch(self) -> list[Surveyed]:
        while self._swept:
            swept = self._swept.popleft()
            self._marks.lower({row.lane_id: row.mark for row in swept if row.due is not None})
            self._free_locked_unique_jobs(swept)
        depth = self._choose_depth()
        self._lookback.starting(depth)
        rows = self._read(self._database, depth, self._parameters(depth))
        self._is_from_start = False
        self.pacing.surveyed(depth.last_cost)
        now = rows[0].now
        self._marks.replace({row.lane_id: row.mark for row in rows if row.lane_id is not None}, now)
        if (age := self._late_commits.longest_ended(rows[0].open_transactions, now)) is not None:
            self._look_back(age, depth)
        return rows

    def _choose_depth(self) -> Depth:
        """Return how far back to survey now. A costly depth that is due goes to the sweeper."""
        lookback = self._lookback
        if self._is_from_start:
            return lookback.whole
        if (depth := lookback.due()) is None:
            return lookback.cheapest()
        if depth.cost <= max(_LONGEST_INLINE, 2 * lookback.shallowest.cost):
            return depth
        if depth is not lookback.shallowest and self._offer_to_sweeper(
            partial(self._sweep, depth, self._parameters(depth))
        ):
            lookback.starting(depth)
        return lookback.shallowest

    def _look_back(self, seconds: float, just_surveyed: Depth) -> None:
        if seconds > just_surveyed.seconds:
            # The margin allows for the wait until that survey.
            self.pacing.expect(self._lookback.ask(1.25 * seconds))

    def _parameters(self, depth: Depth) -> dict[str, object]:
        return (
            self._marks.parameters(depth)
            | self._releaser.parameters
            | self._passing_over.parameters
        )

    def _read(
        self, database: ServiceConnection, depth: Depth, parameters: dict[str, object]
    ) -> list[Surveyed]:
        with database.statement() as connection:
            started = time.monotonic()
            rows = fetch(connection, self._statements.suiting(parameters).survey, parameters)
        depth.took(time.monotonic() - started)
        return list(map(Surveyed.from_row, rows))

    def _sweep(
        self, depth: Depth, parameters: dict[str, object], database: ServiceConnection
    ) -> None:
        """Runs in the sweeper's thread."""
        try:
            rows = self._read(database, depth, parameters)
        except Exception as error:
            logger.warning("Could not search for jobs that became due earlier: %s", brief(error))
            return
        if any(row.due is not None or row.locked_unique_jobs for row in rows):
            self._swept.append(rows)
            self.pacing.hint()

    def _take_in(self, rows: list[Surveyed]) -> None:
        now, clock = rows[0].now, time.monotonic()
        ready, mislabelled = [], []
        for row in rows:
            if row.due is None:
                continue
            if row.due > now:
                self.pacing.expect(clock + row.due - now)
            elif self._router and needs_routing(row):
                self._wait_for(clock)
            elif row.is_mislabelled:
                mislabelled.append(self._lane(row))
            elif (until := self._limits.rests_until(lane := self._lane(row))) > clock:
                self._wait_for(until)
            else:
                ready.append(lane)
        self.lanes.replace(ready, now)
        self._free_locked_unique_jobs(rows)
        if mislabelled:
            self._relabel(mislabelled)

    def _route(self, rows: list[Surveyed]) -> bool:
        lanes = [row for row in rows if row.due is not None and needs_routing(row)]
        refusals = self._passing_over.refused.routing
        if not (self._router and (lanes or refusals.due())):
            return False
        with self._database.transaction() as connection:
            marks = self._router.route(connection, lanes, refusals)
        self._marks.lower(marks)
        return True

    def _relabel(self, lanes: list[Lane]) -> None:
        parameters = lane_parameters(self._definition.columns, lanes, take=RELABEL_BATCH)
        moved = self._passing_over.relabel(parameters)
        # The jobs keep their due times, which may lie behind the marks of their new lanes.
        self._marks.lower(moved)
        self._wait_for(time.monotonic() + (0 if moved else FIRST_POLL))

    def _free_locked_unique_jobs(self, rows: list[Surveyed]) -> None:
        if self._locked_unique_jobs and self._passing_over.refused.key_freeing:
            self._locked_unique_jobs.retry()
        locked = [job for row in rows for job in row.locked_unique_jobs or ()]
        if locked and self._locked_unique_jobs:
            self._locked_unique_jobs.seen(locked)
            self.pacing.expect(time.monotonic() + LONGEST_LOCKED)

    def _wait_for(self, moment: float) -> None:
        self.has_waiting_lanes = True
        self.pacing.expect(moment)

    def _lane(self, row: Surveyed) -> Lane:
        place = (row.lane_id, row.queue, row.priority, row.due, row.key)
        return Lane(*place, self._definition.handlers[row.task], row.limit_key, row.label)
