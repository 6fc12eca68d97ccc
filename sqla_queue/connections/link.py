"""One connection of the library's own, for one thread."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util import greenlet_spawn

from sqla_queue.connections.engines import with_own_pool
from sqla_queue.operations.planner import INDEX_PLANS, configure
from sqla_queue.operations.sqlstate import READ_ONLY_TRANSACTION, sqlstate

SETTINGS = {
    **INDEX_PLANS,
    "plan_cache_mode": "force_generic_plan",
    "default_transaction_isolation": "read committed",
    # Positions in the claim index travel as floats.
    "extra_float_digits": "3",
    "lock_timeout": "500ms",
    "idle_in_transaction_session_timeout": "10s",
}


class Link:
    """Connects on first use, and again after the connection is lost."""

    def __init__(self, engine: Engine, purpose: str) -> None:
        self._engine = with_own_pool(engine, keep_listeners=False)
        self._settings = {**SETTINGS, "application_name": f"sqla_queue {purpose}"}
        self._connection: Connection | None = None

    @contextmanager
    def statement(self) -> Iterator[Connection]:
        """For statements that each commit by themselves, in one round trip."""
        try:
            yield self._connection or self._connect()
        except DBAPIError as error:
            # After a failover, the same address may lead to the new primary.
            if error.connection_invalidated or sqlstate(error) == READ_ONLY_TRANSACTION:
                self.close()
            raise

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.statement() as connection:
            connection.exec_driver_sql("BEGIN")
            try:
                yield connection
            except BaseException:
                if not connection.invalidated:
                    connection.exec_driver_sql("ROLLBACK")
                raise
            connection.exec_driver_sql("COMMIT")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.invalidate()
            connection.close()

    def _connect(self) -> Connection:
        self._connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        try:
            configure(self._connection, self._settings, local=False)
        except BaseException:
            self.close()
            raise
        return self._connection


def run_blocking(function: Callable[[], None], *, with_async_driver: bool) -> None:
    """Run synchronous code that uses links, in a thread that has no event loop running."""
    if with_async_driver:
        asyncio.run(greenlet_spawn(function))
    else:
        function()
