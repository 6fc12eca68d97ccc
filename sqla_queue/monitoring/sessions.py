"""A synchronous session on any queue's database, for tools that watch or manage the queue."""

import threading
import weakref
from datetime import datetime

from sqlalchemy import Engine, select
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.binds import Binds
from sqla_queue.connections import engines
from sqla_queue.db.expressions import NOW
from sqla_queue.session import QueueSession

_engines: weakref.WeakKeyDictionary[Binds, Engine] = weakref.WeakKeyDictionary()
_making = threading.Lock()


def open_session(queue: BaseQueue) -> QueueSession:
    """A new session, whether the application's engine is sync or async. Close it after use."""
    return QueueSession(monitoring_engine(queue), expire_on_commit=False)


def database_time(session: Session) -> datetime:
    """The time by the database's clock, which stamps jobs and may differ from this machine's."""
    now: datetime = session.execute(select(NOW)).scalar_one()
    return now


def monitoring_engine(queue: BaseQueue) -> Engine:
    """A sync engine with a pool of its own, so that watching never starves the application."""
    definition = queue._definition
    engine = engine_of(definition.binds)
    if definition.tenancy is None or definition.schema is None:
        return engine
    present = engine.get_execution_options()
    return engine.execution_options(**definition.tenancy.options(present, definition.schema))


def engine_of(binds: Binds) -> Engine:
    """The `monitoring_engine()` of a whole queue, which is translated to no tenant."""
    with _making:
        if binds not in _engines:
            engine = _own_engine(binds.engine)
            weakref.finalize(binds, engine.dispose)
            _engines[binds] = engine.execution_options(isolation_level="READ COMMITTED")
        return _engines[binds]


def _own_engine(engine: Engine) -> Engine:
    if engine.dialect.is_async:
        engine = engines.counterpart(engine)
    return engines.with_own_pool(engine, keep_listeners=False)
