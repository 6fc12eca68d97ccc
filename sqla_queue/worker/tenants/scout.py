"""Polling many tenants with one statement, which only reads.

It asks each schema a few questions that an index answers at once, such as whether a job is due or
a lease has run out. Only a tenant that says yes costs the worker anything more.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from sqlalchemy import Connection, select

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db import catalog
from sqla_queue.db.precompiled import with_placeholder
from sqla_queue.db.settings import configure
from sqla_queue.db.tenancy import PLACEHOLDER
from sqla_queue.timing import Timed
from sqla_queue.worker.definition import QueueDefinition, Sign
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.tenants.tenant import Tenant, is_outage

GROUP_SIZE = 20
"""Schemas in one statement. Each takes a dozen of the server's locks while that runs."""

_POLL_EVERY = 1.0
_STATEMENTS_PER_SECOND = 10
_SPACING = 25
"""Polling takes no more than one part in this many of the time, unless it is asked for."""
_LONGEST_PAUSE = 10.0
_LEAST_PAUSE = 0.05
_PREPARED = "sqla_queue.scouts"
_numbers = count()


@dataclass(eq=False)
class _Group(Timed):
    """Its members seldom change, so that the server can keep its statement's plan."""

    tenants: list[Tenant] = field(default_factory=list)
    name: str = field(default_factory=lambda: f"sqla_queue_scout_{next(_numbers)}")
    polled_at: float = -math.inf


class Scout:
    """`on_signs` is given each tenant that was polled, with the signs that hold for it."""

    def __init__(
        self,
        definition: QueueDefinition,
        settings: WorkerSettings,
        database: ServiceConnection,
        on_signs: Callable[[Tenant, set[Sign]], None],
    ) -> None:
        self._definition, self._settings, self._database = definition, settings, database
        self._on_signs = on_signs
        self._signs: list[Sign] = []
        self._sql = ""
        self._groups: list[_Group] = []
        self._members: set[Tenant] = set()
        self._asked_at = -math.inf

    @property
    def polled_from(self) -> float:
        return min((each.polled_at for each in self._groups), default=time.monotonic())

    def ask(self) -> None:
        """Have every tenant polled soon. Any thread may call this."""
        self._asked_at = time.monotonic()

    def add(self, tenant: Tenant, signs: Sequence[Sign]) -> None:
        self._signs = self._signs or list(dict.fromkeys(signs))
        if tenant not in self._members:
            if all(len(each.tenants) >= GROUP_SIZE for each in self._groups):
                self._groups.append(_Group())
            group = next(each for each in self._groups if len(each.tenants) < GROUP_SIZE)
            group.tenants.append(tenant)
            group.polled_at = -math.inf
            self._members.add(tenant)

    def step(self) -> float:
        """Poll the groups that are due, and return the seconds until the next is."""
        for group in self._groups:
            gone = [each for each in group.tenants if each.is_leaving or not each.is_served]
            self._members.difference_update(gone)
            group.tenants = [each for each in group.tenants if each in self._members]
        for group in self._groups:
            if self._due_at(group) <= time.monotonic():
                self._poll_group(group)
        return min(map(self._due_at, self._groups), default=math.inf) - time.monotonic()

    def check(self, tenant: Tenant) -> None:
        """Raise if the tenant's tables cannot be read at once."""
        with self._database.transaction() as connection:
            configure(connection, {"lock_timeout": "10ms"}, local=True)
            self._poll(connection, [tenant], self._query(connection, [tenant]))

    def _due_at(self, group: _Group) -> float:
        cost = group.cost * len(self._groups)
        if self._asked_at > group.polled_at:
            return group.polled_at + max(_LEAST_PAUSE, _SPACING / 5 * cost)
        usual = max(_POLL_EVERY, len(self._groups) / _STATEMENTS_PER_SECOND)
        return group.polled_at + max(usual, min(_SPACING * cost, _LONGEST_PAUSE))

    def _poll_group(self, group: _Group) -> None:
        began = time.monotonic()
        try:
            with self._database.statement() as connection:
                if group.tenants:
                    self._poll(connection, group.tenants, self._prepared(connection, group))
        except Exception as error:
            if is_outage(error):
                raise
            for tenant in group.tenants:
                with tenant.containing_errors():
                    self.check(tenant)
        else:
            group.took(time.monotonic() - began)
        group.polled_at = began

    def _poll(self, connection: Connection, tenants: list[Tenant], sql: str) -> None:
        rows = connection.exec_driver_sql(sql, execution_options={"no_parameters": True})
        for number, *answers in rows.all():
            signs = {sign for sign, holds in zip(self._signs, answers, strict=True) if holds}
            self._on_signs(tenants[number], signs)

    def _prepared(self, connection: Connection, group: _Group) -> str:
        """Planning the query takes fifty times as long as running it, so with any driver it is
        prepared. Behind a pooler, that is left to the driver."""
        query = self._query(connection, group.tenants)
        if self._database.is_pooled:
            return query
        prepared: dict[str, int] = connection.info.setdefault(_PREPARED, {})
        if prepared.get(group.name) != hash(query):
            if prepared.pop(group.name, None) is not None:
                catalog.run(connection, f"DEALLOCATE {group.name}")
            catalog.run(connection, f"PREPARE {group.name} AS {query}")
            prepared[group.name] = hash(query)
        return f"EXECUTE {group.name}"

    def _query(self, connection: Connection, tenants: list[Tenant]) -> str:
        self._sql = self._sql or self._compile(connection)
        each = (
            f"SELECT {number}, {self._sql.replace(PLACEHOLDER, catalog.quoted(tenant.schema))}"
            for number, tenant in enumerate(tenants)
        )
        return " UNION ALL ".join(each)

    def _compile(self, connection: Connection) -> str:
        """The columns of one tenant's row. They have no parameters, so they can be repeated."""
        signs = select(*(sign(self._definition, self._settings) for sign in self._signs))
        compiled = with_placeholder(connection, signs, self._definition.columns.table.schema)
        assert not compiled.positiontup
        return compiled.string.removeprefix("SELECT ")
