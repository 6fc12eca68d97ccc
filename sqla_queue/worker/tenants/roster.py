"""Which tenants a worker serves: it follows the application's list, and skips those in trouble."""

import math
import time
from collections.abc import Callable, Sequence

from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.retrying import brief, is_transient
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.tenant_check import TenantCheck
from sqla_queue.errors import SchemaError
from sqla_queue.jobs import presence
from sqla_queue.timing import Throttle
from sqla_queue.worker.consumer import Consumer
from sqla_queue.worker.definition import PeriodicCall, QueueDefinition, Sign
from sqla_queue.worker.service import logger
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.tenants.chores import Chores
from sqla_queue.worker.tenants.rota import Rota
from sqla_queue.worker.tenants.scout import Scout
from sqla_queue.worker.tenants.signs import has_due_jobs
from sqla_queue.worker.tenants.tenant import Tenant, is_outage

OnSchemas = Callable[[QueueDefinition, list[str]], None]
"""Told of all the schemas in which the worker may hold jobs, before it claims in a new one."""

_ASK_EVERY = 2.0
_LOOK_EVERY = 0.25
_LONGEST_ADMISSION = 1.0
_WARN_EVERY = 60.0


class Roster:
    """It belongs to the coordinator's thread. Others call `hint()` and read its properties."""

    def __init__(
        self,
        rota: Rota,
        settings: WorkerSettings,
        database: ServiceConnection,
        calls_of: Callable[[Consumer], Sequence[PeriodicCall]],
        wake_claimer: Callable[[], None],
        wake: Callable[[], None],
        on_schemas: OnSchemas,
    ) -> None:
        self.definition = rota.definition
        self._rota, self._settings, self._database = rota, settings, database
        self._calls_of, self._on_schemas = calls_of, on_schemas
        self._wake_claimer, self._wake = wake_claimer, wake
        self._check = TenantCheck(self.definition.columns)
        self._chores = Chores()
        self._scout = Scout(self.definition, settings, database, self._note_signs)
        self._asked_at = -math.inf
        self._warnings = Throttle(_WARN_EVERY)
        self._listed: list[str] = []
        """All the application's schemas, also if this worker is kept to some."""
        self._strangers: set[str] = set()
        """Schemas that wake-ups have named, although they were not on the list."""
        self._has_new_stranger = False
        rota.ask_scout = self.hint

    @property
    def skipped(self) -> dict[str, str]:
        """The schemas that are set aside, each with the reason."""
        tenants = self._rota.tenants.items()
        return {
            name: why for name, each in tenants if (why := each.trouble) and not each.is_leaving
        }

    @property
    def problem(self) -> str | None:
        """One tenant's trouble is no reason to restart a worker, but that of all may be."""
        skipped = self.skipped
        if not skipped or any(each.is_served for each in self._rota.tenants.values()):
            return None
        name, why = next(iter(skipped.items()))
        return f"it skips all its schemas, as it does {name!r}: {why}"

    def hint(self, schema: str | None = None) -> None:
        """Pass on a wake-up. If it names no schema, any tenant may have new jobs."""
        if schema is None:
            self._scout.ask()
        elif tenant := self._rota.tenants.get(schema):
            tenant.tell_of_jobs()
            self._wake_claimer()
            return
        elif schema not in self._strangers:
            self._strangers.add(schema)
            self._has_new_stranger = True
        self._wake()

    def begin(self) -> None:
        """Admit all tenants, and catch up on what they are owed before the first claim."""
        self._follow(self._names())
        self._admit(math.inf)
        self._scout.step()
        self._chores.step(math.inf)

    def step(self) -> float:
        since = time.monotonic() - self._asked_at
        if since > (_LOOK_EVERY if self._has_new_stranger else _ASK_EVERY):
            self._ask()
        has_more = self._admit(_LONGEST_ADMISSION)
        until_poll = self._scout.step()
        self._rota.scouted_from = self._scout.polled_from
        for tenant in list(self._rota.attended):
            self._chores.review(tenant)
        return min(until_poll, self._chores.step(), 0.0 if has_more else _LOOK_EVERY)

    def finish(self) -> None:
        for tenant in self._rota.tenants.values():
            if tenant.is_served:
                self._sign_off(tenant)

    def is_at_work(self, worker: str) -> bool:
        """Whether a worker holds a lease in any schema that can be read."""
        definition = self.definition
        for name in dict.fromkeys([*self._listed, *self._rota.tenants]):
            try:
                with definition.in_schema(name).reach(self._database).statement() as connection:
                    if presence.holds_a_lease(connection, definition.columns, worker):
                        return True
            except DBAPIError as error:
                if is_outage(error):
                    raise
        return False

    def _names(self) -> list[str]:
        self._asked_at, self._has_new_stranger = time.monotonic(), False
        self._listed, only = self.definition.list_schemas(self._database), self._settings.schemas
        return [name for name in self._listed if not only or name in only]

    def _ask(self) -> None:
        if not self._has_new_stranger:
            self._strangers.clear()
        try:
            names = self._names()
        except Exception as error:
            # The function may ask another database or service, so no error says much about ours.
            if self._warnings.allows():
                logger.warning(
                    "Could not list the schemas, so the last list holds: %s",
                    brief(error),
                    exc_info=None if is_transient(error) else error,
                )
        else:
            self._follow(names)

    def _follow(self, names: list[str]) -> None:
        rota, listed = self._rota, set(names)
        tenants = dict(rota.tenants)
        for name, tenant in rota.tenants.items():
            was_leaving, tenant.is_leaving = tenant.is_leaving, name not in listed
            # A claim may have been under way when it was told to leave, so it goes a round later.
            if was_leaving and tenant.is_leaving and tenant not in rota.attended:
                self._sign_off(tenants.pop(name))
                self._chores.remove(tenant)
                rota.unsettled.discard(tenant)
            elif was_leaving and not tenant.is_leaving:
                tenant.is_served = False
        tenants |= {name: rota.new_tenant(name) for name in names if name not in tenants}
        if tenants.keys() != rota.tenants.keys():
            self._on_schemas(self.definition, list(tenants))
        rota.tenants, self._chores.tenants = tenants, len(tenants)

    def _admit(self, longest: float) -> bool:
        """Take in tenants that are new or were set aside. Return whether more are waiting."""
        now, tenants = time.monotonic(), self._rota.tenants.values()
        waiting = [t for t in tenants if not (t.is_served or t.is_leaving) and t.retry_at <= now]
        if not waiting:
            return False
        with self._database.statement() as connection:
            shapes = self._check.shapes(connection, [each.schema for each in waiting])
        for tenant in waiting:
            if time.monotonic() > now + longest:
                return True
            with tenant.containing_errors():
                self._take_in(tenant, shapes.get(tenant.schema))
        return False

    def _take_in(self, tenant: Tenant, shape: str | None) -> None:
        database = tenant.definition.reach(self._database)
        problem = self._check.problem(tenant.schema, shape, database.statement)
        tenant.is_unfit = problem is not None
        if problem:
            tenant.set_aside(SchemaError(problem))
            # One statement looks at all such tenants, so they need no growing pauses.
            tenant.retry_at = self._asked_at + _ASK_EVERY
            return
        if tenant not in self._chores:
            self._chores.add(tenant, self._calls_of(tenant), database)
        self._scout.add(tenant, [has_due_jobs, *self._chores.signs(tenant)])
        if tenant.trouble:
            self._scout.check(tenant)
        tenant.serve()
        self._chores.review(tenant)
        self._wake_claimer()

    def _note_signs(self, tenant: Tenant, signs: set[Sign]) -> None:
        self._chores.note(tenant, signs)
        if not signs:
            self._rota.unsettled.discard(tenant)
        elif has_due_jobs in signs or self._settings.burst:
            self._rota.unsettled.add(tenant)
            # A tenant with known jobs is in line already, and surveys when it sees fit.
            if tenant.is_idle:
                tenant.tell_of_jobs()
                self._wake_claimer()

    def _sign_off(self, tenant: Tenant) -> None:
        try:
            with tenant.definition.reach(self._database).statement() as connection:
                presence.leave(connection, tenant.columns, self._settings.name)
        except DBAPIError as error:  # its schema may have been dropped
            if is_outage(error):
                raise
