"""The service that makes a worker's periodic calls: presence, reclaiming, cron and cleaning up.

There is no leader. Every worker makes these calls, and each call is safe beside the others'.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from sqla_queue.connections.retrying import brief, is_transient, reconnecting
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.connections.stalls import StallWatch
from sqla_queue.connections.tracking import application_name
from sqla_queue.db import backends
from sqla_queue.db.schema_check import verify_schema
from sqla_queue.handling.self_blocking import SelfBlockWatch
from sqla_queue.jobs import presence, progress, rate_windows
from sqla_queue.schedules.declared import Cron
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.timing import Throttle
from sqla_queue.worker.adopter import adopt_batch
from sqla_queue.worker.claimer import Claimer
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.definition import Paced, PeriodicCall
from sqla_queue.worker.expirer import Expirer
from sqla_queue.worker.handlers import Handlers
from sqla_queue.worker.reclaimer import Reclaimer
from sqla_queue.worker.service import Service, Siblings, logger
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.stuck_jobs import StuckJobWatch
from sqla_queue.worker.tenants import signs
from sqla_queue.worker.tenants.roster import OnSchemas, Roster
from sqla_queue.worker.tenants.rota import Rota

_LISTENERS = ("sqla_queue listener", "sqla_queue events")
_DEAF_AFTER = 60.0
_WARN_EVERY = 60.0
_ADOPT_EVERY = 2.0
_REPORT_REST = 0.2
"""Seconds, for each tenant, between a worker's reports to a tenant whose jobs it isn't running."""
_CRON_REST = 10.0
"""Seconds, for each tenant, between two looks at a cron task that is not due."""
_WORTH_A_REPORT = 1.0
"""Once it has held a tenant's jobs for this many seconds, it reports there at the usual pace."""
_MOST_PROBLEMS = 10
_BURST_CONNECT_TIMEOUT = 10.0


@dataclass
class _Scheduled:
    call: PeriodicCall
    database: ServiceConnection
    due_at: float = 0.0


class Coordinator(Service):
    name = "coordinator"

    def __init__(
        self,
        claimer: Claimer,
        settings: WorkerSettings,
        handlers: Handlers,
        siblings: Siblings,
        problems: Callable[[], list[str]],
        on_unreachable: Callable[[], None],
        on_schemas: OnSchemas,
    ) -> None:
        super().__init__(claimer.databases, siblings)
        self._problems = problems
        self._warnings = Throttle(_WARN_EVERY)
        self._on_unreachable = on_unreachable
        self._claimer = claimer
        self._settings = settings
        self._watches: WeakValueDictionary[Consumer, StuckJobWatch] = WeakValueDictionary()
        self.rosters = [
            Roster(
                rota,
                settings,
                self.databases[rota.definition.binds.engine],
                partial(self._periodic_calls_of, rota=rota),
                claimer.wake,
                self.wake,
                on_schemas,
            )
            for rota in claimer.rotas
        ]
        self._periodic = [
            _Scheduled(call, self._database(consumer))
            for consumer in claimer.consumers
            for call in self._periodic_calls_of(consumer)
        ]
        for engine, database in self.databases.items():
            self._periodic.append(_Scheduled(StallWatch(handlers.dialects(engine)), database))
            self._periodic.append(_Scheduled(SelfBlockWatch(handlers.connection_use), database))

    def prepare(self) -> None:
        """Wait until the server answers. A refused login or a wrong schema is raised at once."""
        give_up_at = time.monotonic() + (
            _BURST_CONNECT_TIMEOUT if self._settings.burst else math.inf
        )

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
        for consumer in self._claimer.consumers:
            with self._database(consumer).statement() as connection:
                verify_schema(connection, consumer.columns)
        for roster in self.rosters:
            roster.begin()
        self.step()

    def step(self) -> float:
        # The most overdue call goes first, so one that keeps failing cannot starve the rest.
        for each in sorted(self._periodic, key=lambda each: each.due_at):
            if each.due_at <= (now := time.monotonic()):
                each.due_at = now
                each.due_at = each.call(each.database) + time.monotonic()
        pauses = [roster.step() for roster in self.rosters]
        return min([min(each.due_at for each in self._periodic) - time.monotonic(), *pauses])

    def problems(self) -> list[str]:
        watches = filter(None, (each() for each in self._watches.valuerefs()))
        found = [watch.problem for watch in watches] + [each.problem for each in self.rosters]
        return list(filter(None, found))[:_MOST_PROBLEMS]

    def finish(self) -> None:
        try:
            for consumer in self._claimer.consumers:
                with self._database(consumer).statement() as connection:
                    presence.leave(connection, consumer.columns, self._settings.name)
            for roster in self.rosters:
                roster.finish()
        except Exception as error:
            logger.warning("Could not sign off from the registry: %s", brief(error))

    def _periodic_calls_of(
        self, consumer: Consumer, rota: Rota | None = None
    ) -> list[PeriodicCall]:
        c, definition, lease = consumer.columns, consumer.definition, self._settings.lease
        hint = partial(self._claimer.hint, consumer)
        self._watches[consumer] = watch = StuckJobWatch(self._claimer, consumer, self._settings)
        on_sign = partial(Paced, rest=10.0, is_first=False)
        end_transactions = partial(self._end_silent_workers_transactions, c)

        rest = 0.0

        def tick(cron: Cron, database: ServiceConnection) -> float:
            return cron(database, _CRON_REST * len(rota.tenants)) if rota else cron(database)

        def holds_jobs() -> bool:
            return rota is None or rota.has_attended_for(consumer) > _WORTH_A_REPORT

        def report(database: ServiceConnection) -> float:
            nonlocal rest
            tenants = 0 if rota is None or holds_jobs() else len(rota.tenants)
            rest = max(0.0, _REPORT_REST * tenants - presence.REPORT_EVERY)
            return self._report_presence(consumer, database, rest)

        return [
            Paced(report, rest=_REPORT_REST, is_needed=lambda: not rest or holds_jobs()),
            on_sign(Reclaimer(c, lease, consumer.held.refused.reclaim, hint), signs.has_lapsed),
            on_sign(partial(self._adopt, consumer), signs.has_unadopted),
            on_sign(watch, signs.has_due_jobs, is_needed=lambda: watch.problem is not None),
            on_sign(
                Expirer(definition, hint), signs.has_overdue, rest=1 if definition.expiries else 10
            ),
            on_sign(end_transactions, signs.has_lapsed, lingers=lease),
            on_sign(partial(_delete_leftovers, c)),
            *(make() for make in definition.periodic),
            *(Paced(partial(tick, cron), rest=0) for cron in definition.crons.values()),
        ]

    def _database(self, consumer: Consumer) -> ServiceConnection:
        return self.databases[consumer.definition.binds.engine]

    def _adopt(self, consumer: Consumer, database: ServiceConnection) -> float:
        if not adopt_batch(database, consumer.columns):
            return _ADOPT_EVERY
        self._claimer.hint(consumer)
        return 0.0

    def _report_presence(
        self, consumer: Consumer, database: ServiceConnection, rest: float
    ) -> float:
        settings, claimer, labelling = self._settings, self._claimer, consumer.definition.labelling
        report = presence.Report(
            queues=list(settings.queues),
            tasks=sorted(consumer.definition.handlers),
            concurrency=settings.concurrency,
            lease=settings.lease,
            running=claimer.running,
            jobs_ended=claimer.jobs_ended,
            problems=self._problems(),
            refusals=consumer.held.refused.report(),
            label_rules={} if labelling is None else labelling.rules,
            application_name=application_name(),
            rest=rest,
            has_had_room_for=self._watches[consumer].has_had_room_for,
        )
        if report.problems and self._warnings.allows():
            logger.warning(
                "Worker %s is not healthy: %s", settings.name, "; ".join(report.problems)
            )
        with database.statement() as connection:
            presence.report(
                connection,
                consumer.columns,
                settings.name,
                report,
                is_direct=not database.is_pooled,
            )
        return min(presence.REPORT_EVERY, settings.lease / 3)

    def _end_silent_workers_transactions(
        self, c: QueueColumns, database: ServiceConnection
    ) -> float:
        with database.statement() as connection:
            found = presence.abandoned_transactions(connection, c)
        for worker, abandoned in found.items():
            # A worker that has had to skip one tenant is silent there, and well in the others.
            if any(roster.is_at_work(worker) for roster in self.rosters):
                continue
            with database.statement() as connection:
                if ended := presence.end_transactions(connection, worker, abandoned):
                    logger.warning(
                        "Ended transactions that a silent worker had left open: %d", ended
                    )
        return 2.0


def _delete_leftovers(c: QueueColumns, database: ServiceConnection) -> float:
    with database.statement() as connection:
        presence.forget_dead(connection, c)
        progress.forget_finished(connection, c)
        rate_windows.forget_expired(connection, c)
        for name in _LISTENERS:
            backends.end_deaf_listeners(connection, name, _DEAF_AFTER)
    return 60.0
