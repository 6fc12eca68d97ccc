"""The engine behind a worker's `ctx.session`."""

import time
from contextlib import suppress

from sqlalchemy import Engine, exc
from sqlalchemy.pool import PoolProxiedConnection

from sqla_queue.connections import engines
from sqla_queue.handling import connection_state, guard
from sqla_queue.handling.environment import current_transaction
from sqla_queue.internals import engines as internals


class HandlerEngine(Engine):
    """A job waits for one of its connections for as long as it takes, and at no cost to itself."""

    runs_code_to_connect = True

    def raw_connection(self) -> PoolProxiedConnection:
        transaction = current_transaction.get()
        if transaction is None:
            return self._prepared()
        transaction.note_use()
        waiting_since, wait = transaction.environment.connection_use.waiting_since, object()
        waiting_since[wait] = time.monotonic()
        try:
            with transaction.timeout.paused():
                # Jobs that each hold a connection and want another could wait for ever.
                while transaction.can_wait:
                    with suppress(exc.TimeoutError):
                        return self._prepared()
                return self._prepared()
        except Exception as error:
            transaction.connect_error = error
            raise
        finally:
            del waiting_since[wait]

    def _prepared(self) -> PoolProxiedConnection:
        raw = super().raw_connection()
        try:
            connection_state.prepare(raw, is_set_up_by_application=self.runs_code_to_connect)
        except BaseException:
            raw.invalidate()
            raise
        return raw


def handler_engine(engine: Engine, pooled: Engine) -> Engine:
    """The connections of `pooled`, with the options and listeners of the application's `engine`."""
    made = engines.behaving_like(engine, pooled, HandlerEngine)
    assert isinstance(made, HandlerEngine)
    made.runs_code_to_connect = internals.runs_code_to_connect(engine)
    guard.listen(made)
    return made
