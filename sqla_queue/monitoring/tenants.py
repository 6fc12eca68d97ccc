"""Queues as tools see them: one for each tenant, under a label that tells its table apart."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from copy import copy
from itertools import groupby
from typing import TypeVar

from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.tenant_check import TenantCheck
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.presence import WorkerRecord
from sqla_queue.monitoring.sessions import engine_of, monitoring_engine
from sqla_queue.session import QueueSession

_endings: weakref.WeakKeyDictionary[BaseQueue, str] = weakref.WeakKeyDictionary()

Q = TypeVar("Q", bound=BaseQueue)


def has_schemas(queue: BaseQueue) -> bool:
    """Whether it stands for many tenants, and so has to be narrowed to one before it is read."""
    return queue._definition.tenancy is not None and queue._definition.schema is None


def schemas_of(queue: BaseQueue) -> list[str]:
    """The names that the queue's `schemas=` gives now."""
    if not queue._definition.tenancy:
        return []
    binds = queue._definition.binds
    with (binds.application or nullcontext)(), QueueSession(engine_of(binds)) as session:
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


def unfit_schemas(tenants: Sequence[Q]) -> dict[Q, str]:
    """Of the copies that `each_schema()` gives, those that are missing or behind, and how."""
    unfit = {}
    for tenancy, alike in groupby(tenants, lambda each: each._definition.tenancy):
        if tenancy:
            by_schema = {each.schema or "": each for each in alike}
            first = next(iter(by_schema.values()))
            check = TenantCheck(first._columns)
            with monitoring_engine(first).connect() as connection:
                shapes = check.shapes(connection, list(by_schema))
            for schema, each in by_schema.items():
                connect = monitoring_engine(each).connect
                if problem := check.problem(schema, shapes.get(schema), connect):
                    unfit[each] = problem
    return unfit


def latest_reports(workers: Iterable[WorkerRecord]) -> list[WorkerRecord]:
    """A worker reports to each of its tenants, so keep the last that it said to any."""
    latest = {each.name: each for each in sorted(workers, key=lambda each: each.seen_at)}
    return [latest[name] for name in sorted(latest)]


def told_apart(queues: Iterable[Q]) -> list[Q]:
    """Several databases may each have a table of one name. The second is labelled `jobs-2`."""
    seen, told = Counter[str](), []
    for queue in dict.fromkeys(queues):
        seen[label := label_of(queue)] += 1
        if seen[label] > 1:
            queue = copy(queue)
            _endings[queue] = f"-{seen[label]}"
        told.append(queue)
    return told


def label_of(queue: BaseQueue, *, with_schema: bool = True) -> str:
    """The name of the queue's table, after its tenant's schema if it has one."""
    schema = queue._definition.schema if with_schema else None
    name = queue.table.fullname if schema is None else f"{schema}.{queue.table.name}"
    return name + _endings.get(queue, "")


def _for_tenant(queue: Q, schema: str) -> Q:
    made = copy(queue)
    made._definition = queue._definition.in_schema(schema)
    _endings[made] = _endings.get(queue, "")
    return made
