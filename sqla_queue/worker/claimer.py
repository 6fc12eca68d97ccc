"""The service that claims jobs for a worker's free slots and writes their outcomes."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, groupby
from operator import attrgetter
from types import MappingProxyType

from sqla_queue.connections.retrying import brief
from sqla_queue.db.settings import CLAIM_PLANS
from sqla_queue.handling.batches import by_tenant
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.observers import tell
from sqla_queue.jobs.retry import HANDED_BACK, UNRUN
from sqla_queue.worker import health
from sqla_queue.worker.background import Background
from sqla_queue.worker.consumer import Consumer, statements_for
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.executors import LoopExecutor, Run, ThreadExecutor, load_ahead
from sqla_queue.worker.handlers import Handlers
from sqla_queue.worker.isolation import Isolation, must_run_alone
from sqla_queue.worker.payload_budget import PayloadBudget
from sqla_queue.worker.service import Service, Siblings, logger
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.tenants.rota import Rota
from sqla_queue.worker.tenants.tenant import Tenant

_LAST_WRITES = 3.0
"""Seconds past the grace period in which outcomes may still be written."""
_BURST_POLL = 0.1
_has_lapsed = attrgetter("has_lapsed")
_task = attrgetter("task")
_consumer = attrgetter("consumer")
_since = attrgetter("since")
_serving = attrgetter("serving")
_LONGEST_COMMIT = 0.002
_GATHER = 0.00005
"""Seconds to wait when only some of the jobs just started have ended.

Quick jobs all end within this time, so one statement completes them and refills their slots.
"""


class Claimer(Service):
    name = "claimer"
    # Consumers rely on a claim returning rows in the order picked, which takes a TID scan.
    connection_settings = MappingProxyType(CLAIM_PLANS.settings | {"enable_tidscan": "on"})

    def __init__(
        self,
        definitions: Sequence[QueueDefinition],
        settings: WorkerSettings,
        handlers: Handlers,
        siblings: Siblings,
    ) -> None:
        engines = [definition.binds.engine for definition in definitions]
        # Whatever broke the claimer's connection has most likely broken the handlers' too.
        super().__init__(engines, siblings, on_reconnect=handlers.expire_pools)
        self._settings = settings
        self.completer = Background("completer", engines, siblings, self._batch_written)
        """It writes large batches of completions."""
        self.sweeper = Background("sweeper", engines, siblings, self.wake, self.connection_settings)
        """It makes the surveys that look far back."""
        self._budget = PayloadBudget(settings.payload_budget)
        self.consumers: list[Consumer] = []
        """One for each queue without `schemas=`."""
        self.rotas: list[Rota] = []
        """One for each queue with them."""
        for each in definitions:
            self._add(each)
        self._handlers = handlers
        self._committers = handlers.committers
        self.threads = ThreadExecutor(settings.concurrency, handlers.variables, self._run_ended)
        self.tasks = LoopExecutor(handlers.loop, self._run_ended) if handlers.loop else None
        self.jobs_ended = 0
        self._turn_order = deque[Consumer | Rota]([*self.consumers, *self.rotas])
        self._running: set[Run] = set()
        self._ended: deque[Run] = deque()
        self._isolation = Isolation()
        self._idle_since: float | None = None
        self._hand_back_at = math.inf
        self._has_just_dispatched = self._has_waited = False

    def _add(self, definition: QueueDefinition) -> None:
        database = self.databases[definition.binds.engine]
        shared = (self._settings, database, self.completer, self.sweeper, self._budget)
        if not definition.tenancy:
            self.consumers.append(Consumer(definition, *shared))
            return
        statements = statements_for(definition, self._settings)

        def make(its: QueueDefinition, on_hint: Callable[[Tenant], None]) -> Tenant:
            return Tenant(its, *shared, statements=statements, on_hint=on_hint)

        self.rotas.append(Rota(definition, make))

    @property
    def active_consumers(self) -> list[Consumer]:
        """The consumers that may hold jobs, which few of the tenants do. Any thread may ask."""
        if not self.rotas:
            return self.consumers
        return [*self.consumers, *chain(*(list(rota.attended) for rota in self.rotas))]

    @property
    def running(self) -> int:
        return len(self._running)

    def prepare(self) -> None:
        for service in (self.completer, self.sweeper):
            service.start()
        self.ended.add_done_callback(lambda _: self.completer.ask_to_stop())
        self.ended.add_done_callback(lambda _: self.sweeper.ask_to_stop())

    def problems(self) -> list[str]:
        """Refusals are the worker's problem for as long as nothing shows that other rows pass."""
        stages = [
            s for c in self.active_consumers for s in (c.held.refused.claim, c.held.refused.outcome)
        ]
        first = min((each for stage in stages for each in stage.unproven), key=_since, default=None)
        if first is None or (stalled := time.monotonic() - first.since) <= health.STALLED_AFTER:
            return []
        return [f"its claimer has been stuck for {stalled:.0f} s: {first.message}"]

    def finish(self) -> None:
        try:
            for consumer in self.active_consumers:
                with consumer.containing_errors():
                    consumer.held.let_go()
        except Exception as error:
            logger.warning("Could not give back jobs whose outcome was refused: %s", brief(error))
        self.completer.stop()
        self.sweeper.stop()

    def _run_ended(self, run: Run) -> None:
        self._ended.append(run)
        self.wake()

    def hint(self, consumer: Consumer) -> None:
        consumer.hint()
        self.wake()

    def cancel(self, jobs: Sequence[ClaimedJob]) -> None:
        """Tell these jobs' handlers to stop."""
        for job in jobs:
            job.cancelled = True
        if jobs and self.tasks:
            self.tasks.interrupt()

    def wind_down(self, hand_back_at: float) -> None:
        """Claim no more, and hand back the jobs that still run at this monotonic time."""
        self._hand_back_at = min(self._hand_back_at, hand_back_at)
        self.wake()

    @property
    def _is_winding_down(self) -> bool:
        return self._hand_back_at < math.inf

    @property
    def free_slots(self) -> int:
        is_full = self._is_winding_down or self._budget.is_spent
        return 0 if is_full else max(0, self._settings.concurrency - self.running)

    def step(self) -> float:
        if self._has_just_dispatched and 0 < len(self._ended) < self.running:
            time.sleep(_GATHER)
        self._has_just_dispatched = False
        self._collect()
        if self._is_winding_down and self._has_wound_down():
            self.ask_to_stop()
            return 0.0
        if self._awaits_commit():
            return _LONGEST_COMMIT
        self._turn_order.rotate()
        for source in self._turn_order:
            if jobs := source.turn(self.free_slots):
                self._dispatch(source.claimant, jobs)
        if self._isolation:
            self._ended += self._isolation.give_up(on_all=self._is_winding_down)
            self._ended += self._isolation.start_what_can(self._start)
        if self._ended:
            return 0.0
        pause = min(source.pause(self.free_slots) for source in self._turn_order)
        if self._is_winding_down:
            return min(pause, 0.05) if self._holds_jobs else 0.0
        return self._end_burst_if_drained(pause) if self._settings.burst else pause

    def _awaits_commit(self) -> bool:
        """Whether to put the next claim off, once, until the committer's transaction has ended.

        That commit is about to free many slots. If the few that are free now were filled first,
        their jobs would stay out of step, and need their own claim, load and commit in every round.
        """
        is_worth_it = not self._has_waited and 0 < 2 * self.free_slots < sum(
            map(_serving, self._committers)
        )
        self._has_waited = is_worth_it
        return is_worth_it

    def _batch_written(self) -> None:
        for consumer in self.active_consumers:
            if consumer.is_idle:
                self.hint(consumer)

    def _collect(self) -> None:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        # A run that was handed back while its handler still ran has its outcome already.
        ended = [run for run in ended if run in self._running]
        if not ended:
            return
        self._running.difference_update(ended)
        self._isolation.ended(ended)
        for consumer, group in groupby(ended, _consumer):
            runs = list(group)
            jobs = [job for run in runs for job in run.jobs]
            self.jobs_ended += len(jobs)
            consumer.ended(jobs)
            if observers := consumer.definition.observers:
                tell(observers, [job for run in runs if run.jobs[0].started for job in run.jobs])

    def _dispatch(self, consumer: Consumer, jobs: list[ClaimedJob]) -> None:
        self._idle_since, self._has_just_dispatched = None, True
        if (runners := consumer.runners) is None:
            runners = consumer.runners = self._handlers.runners(consumer.definition, consumer.hint)
        size = runners[jobs[0].task].handler.batch_size
        if size:
            runner = runners[jobs[0].task]
            # A batch holds one tenant's jobs, so grouping them first makes the batches fuller.
            if not runner.handler.mixes_tenants:
                jobs = list(chain(*by_tenant(jobs, consumer.definition.trace_headers)))
            runs = [Run(consumer, runner, part) for part in _batches(jobs, size)]
        else:
            runs = [Run(consumer, runners[job.task], (job,)) for job in jobs]
        self._running.update(runs)
        if self._is_winding_down:
            for job in jobs:
                job.requeue = UNRUN
            self._ended += runs
            return
        if any(map(_has_lapsed, jobs)):
            lapsed = [run for run in runs if any(map(_has_lapsed, run.jobs))]
            runs = [run for run in runs if not any(map(_has_lapsed, run.jobs))]
            for run in lapsed:
                self._isolation.add(run)
        if any(runners[task].loads_ahead for task in set(map(_task, jobs))):
            load_ahead(runs, self._start)
        else:
            self._start(runs)

    def _start(self, runs: list[Run]) -> None:
        if self.tasks and (awaited := [run for run in runs if run.runner.handler.is_async]):
            self.tasks.submit(awaited)
            if len(awaited) == len(runs):
                return
            runs = [run for run in runs if not run.runner.handler.is_async]
        if runs:
            self.threads.submit(runs)

    def _has_wound_down(self) -> bool:
        overdue = time.monotonic() - self._hand_back_at
        if overdue >= 0 and self._running:
            logger.warning("Handing back %d jobs that are still running", self.running)
            for run in self._running:
                self.cancel(run.jobs)
                run.consumer.held.hand_back_running(run.jobs)
                if run.jobs[0].started:
                    copies = [job.handed_back_copy(HANDED_BACK) for job in run.jobs]
                    copies[0].ended = time.perf_counter()
                    tell(run.consumer.definition.observers, copies)
            self._running.clear()
        return overdue > _LAST_WRITES or not self._holds_jobs

    @property
    def _holds_jobs(self) -> bool:
        return bool(self._running) or any(consumer.held for consumer in self.active_consumers)

    def _end_burst_if_drained(self, pause: float) -> float:
        if not all(source.is_drained for source in self._turn_order):
            return pause
        now = time.monotonic()
        self._idle_since = self._idle_since or now
        if not any(source.expects_more(now - self._idle_since) for source in self._turn_order):
            self.ask_to_stop()
        return min(_BURST_POLL, *(source.pause(self.free_slots) for source in self._turn_order))


def _batches(jobs: list[ClaimedJob], size: int) -> list[list[ClaimedJob]]:
    together = [job for job in jobs if not must_run_alone(job)]
    batches = [together[start : start + size] for start in range(0, len(together), size)]
    return batches + [[job] for job in jobs if must_run_alone(job)]
