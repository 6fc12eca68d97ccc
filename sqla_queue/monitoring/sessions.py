"""A synchronous session on any queue's database, for tools that watch or manage the queue."""

import threading
import weakref
from contextlib import nullcontext
from copy import copy
from datetime import datetime
from typing import TypeVar

from sqlalchemy import Engine, select
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.binds import Binds
from sqla_queue.connections import engines
from sqla_queue.db.expressions import NOW
from sqla_queue.errors import ArgumentError
from sqla_queue.session import QueueSession

_engines: weakref.WeakKeyDictionary[Binds, Engine] = weakref.WeakKeyDictionary()
_making = threading.Lock()

Q = TypeVar("Q", bound=BaseQueue)


def has_schemas(queue: BaseQueue) -> bool:
    """Whether it stands for many tenants, and so has to be narrowed to one before it is read."""
    return queue._definition.tenancy is not None and queue._definition.schema is None


def schemas_of(queue: BaseQueue) -> list[str]:
    """The names that the queue's `schemas=` gives now."""
    if not queue._definition.tenancy:
        return []
    binds = queue._definition.binds
    with (binds.application or nullcontext)(), QueueSession(_engine_of(binds)) as session:
        return queue.schemas(session)


def in_schema(queue: Q, schema: str) -> Q:
    """A copy of the queue for one tenant, on which `open_session()` reaches that one's tables."""
    if schema not in schemas_of(queue):
        raise ArgumentError(f"The queue of {queue.model.__name__} has no schema {schema!r:.80}")
    return _for_tenant(queue, schema)


def each_schema(queue: Q) -> list[Q]:
    """A copy for each tenant, or the queue itself if it has none."""
    if not has_schemas(queue):
        return [queue]
    return [_for_tenant(queue, schema) for schema in schemas_of(queue)]


def label_of(queue: BaseQueue) -> str:
    """The name of the queue's table, after its tenant's schema if it has one."""
    schema = queue._definition.schema
    return queue.table.fullname if schema is None else f"{schema}.{queue.table.name}"


def _for_tenant(queue: Q, schema: str) -> Q:
    made = copy(queue)
    made._definition = queue._definition.in_schema(schema)
    return made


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
    engine = _engine_of(definition.binds)
    if definition.tenancy is None or definition.schema is None:
        return engine
    present = engine.get_execution_options()
    return engine.execution_options(**definition.tenancy.options(present, definition.schema))


def _engine_of(binds: Binds) -> Engine:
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
