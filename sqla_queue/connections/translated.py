"""A service's connection, as one tenant uses it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sqlalchemy import Connection

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.tenancy import Tenancy
from sqla_queue.internals.engines import restoring_options


class TranslatedConnection(ServiceConnection):
    """Within its blocks, the queue's tables are those in the tenant's schema.

    It has no connection of its own, so any number of tenants cost a service only its one.
    """

    def __init__(self, shared: ServiceConnection, tenancy: Tenancy, schema: str) -> None:
        self._shared, self._tenancy, self._schema = shared, tenancy, schema

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)

    def statement(self) -> AbstractContextManager[Connection]:
        return self._translating(self._shared.statement())

    def transaction(self) -> AbstractContextManager[Connection]:
        return self._translating(self._shared.transaction())

    def bare(self) -> AbstractContextManager[Connection]:  # type: ignore[override]
        return self._translating(self._shared.bare())

    def close(self) -> None:
        self._shared.close()

    @contextmanager
    def _translating(self, block: AbstractContextManager[Connection]) -> Iterator[Connection]:
        with block as connection, translated(connection, self._tenancy, self._schema):
            yield connection


@contextmanager
def translated(connection: Connection, tenancy: Tenancy, schema: str) -> Iterator[None]:
    """Send a connection's statements to a tenant's schema for a block."""
    with restoring_options(connection):
        connection.execution_options(**tenancy.options(connection.get_execution_options(), schema))
        yield
