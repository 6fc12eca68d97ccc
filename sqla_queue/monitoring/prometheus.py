"""Prometheus metrics: the queue's state from the database, and a worker's own attempts."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from sqla_queue.base_queue import BaseQueue
from sqla_queue.extras import needs_extra
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.internals.prometheus import observe_all
from sqla_queue.loggers import get_logger
from sqla_queue.monitoring import scrape
from sqla_queue.monitoring.attempts import observe_once, outcome
from sqla_queue.monitoring.formatting import describe_error
from sqla_queue.monitoring.tenants import each_schema, has_schemas, label_of, told_apart

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.metrics_core import Metric
    from prometheus_client.registry import Collector

__all__ = ["QueueCollector", "instrument"]

logger = get_logger("sqla_queue.metrics")

BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
MOST_SCHEMAS = 500
"""A process counts the attempts of any further tenants together, as `OTHER_SCHEMAS`."""
OTHER_SCHEMAS = "(other)"
_LABELS = ("table", "queue", "task")
_started, _reruns = attrgetter("started"), attrgetter("reruns")


class QueueCollector(Collector):
    """Reads the queues' state at each scrape. Register it in one process, not in every worker."""

    def __init__(self, *queues: BaseQueue) -> None:
        self._queues = told_apart(queues)

    def describe(self) -> list[Metric]:
        """Without this, registering would connect to the database."""
        return list(_families().values())

    def collect(self) -> list[Metric]:
        families = _families()
        for queue in self._queues:
            table = label_of(queue, with_schema=False)
            for name, value, labels in _measure(queue):
                families[name].add_sample(f"sqla_queue_{name}", {"table": table, **labels}, value)
        return [family for family in families.values() if family.samples]


def _measure(queue: BaseQueue) -> list[scrape.Measurement]:
    """A tenant's series have a `schema` label, and each tenant has an `up` of its own."""
    try:
        read = [scrape.Measurement("up", 1), *scrape.read(queue)]
        tenants = each_schema(queue) if has_schemas(queue) else []
    except Exception as error:  # the function of `schemas=` may raise anything
        logger.warning("No metrics for %s: %s", label_of(queue), describe_error(error))
        read, tenants = [scrape.Measurement("up", 0)], []
    if queue.schema is not None:
        return [each._replace(labels={"schema": queue.schema, **each.labels}) for each in read]
    return read + [each for tenant in tenants for each in _measure(tenant)]


def instrument(*queues: BaseQueue, registry: CollectorRegistry = REGISTRY) -> None:
    """Count and time the attempts that this process makes at these queues' jobs."""
    if registry not in _meters:
        _meters[registry] = _Meters(registry)
    for queue in queues:
        observe_once(queue, _Measuring(queue.table.fullname, _meters[registry]))


def is_instrumented(queue: BaseQueue) -> bool:
    return any(isinstance(each, _Measuring) for each in queue._definition.observers)


def _families() -> dict[str, Metric]:
    return {
        name: Metric(
            f"sqla_queue_{name.removesuffix('_total')}",
            meaning,
            "counter" if name.endswith("_total") else "gauge",
        )
        for name, meaning in scrape.MEANINGS.items()
    }


class _Meters(Collector):
    """Only the counter tells tenants apart, as each histogram would add 15 series for a tenant."""

    def __init__(self, registry: CollectorRegistry) -> None:
        shared: dict[str, Any] = {"namespace": "sqla_queue", "registry": None}
        # A counter's labels are fixed, so a second of the same name has the tenants' series.
        self._attempts, self._tenants_attempts = (
            Counter("attempts", "Attempts ended.", (*_LABELS, "outcome", *more), **shared)
            for more in ((), ("schema",))
        )
        self._schemas: set[str] = set()
        shared |= {"labelnames": _LABELS, "buckets": BUCKETS, "registry": registry}
        self.duration = Histogram(
            "duration_seconds", "Time in the handler and its commit.", **shared
        )
        self.wait = Histogram("wait_seconds", "Time from due to started.", **shared)
        registry.register(self)

    def describe(self) -> list[Metric]:
        return list(self._attempts.describe())

    def collect(self) -> list[Metric]:
        [family], [of_tenants] = self._attempts.collect(), self._tenants_attempts.collect()
        family.samples += of_tenants.samples
        return [family]

    def attempts(self, *labels: str, schema: str | None) -> Counter:
        if schema is None:
            return self._attempts.labels(*labels)
        if len(self._schemas) < MOST_SCHEMAS:
            self._schemas.add(schema)
        name = schema if schema in self._schemas else OTHER_SCHEMAS
        return self._tenants_attempts.labels(*labels, name)


_meters: WeakKeyDictionary[CollectorRegistry, _Meters] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Measuring:
    table: str
    meters: _Meters

    def __call__(self, jobs: Sequence[ClaimedJob]) -> None:
        by_labels = defaultdict(list)
        for job in jobs:
            ending = "done" if job.requeue is None else outcome(job)
            by_labels[job.queue, job.task, ending].append(job)
        meters, epoch = self.meters, time.time() - time.perf_counter()
        for (queue, task, ending), alike in by_labels.items():
            labels, schema = (self.table, queue, task), alike[0].schema
            meters.attempts(*labels, ending, schema=schema).inc(len(alike))
            if reruns := sum(map(_reruns, alike)):
                meters.attempts(*labels, "interrupted", schema=schema).inc(reruns)
            runs = list(filter(_started, alike))
            observe_all(meters.duration.labels(*labels), [job.ended - job.started for job in runs])
            # A job may be due at minus infinity, and the server's clock may be ahead of this one.
            waits = [epoch + job.started - (job.due if job.due > 0 else 0) for job in runs]
            observe_all(meters.wait.labels(*labels), [wait if wait > 0 else 0 for wait in waits])
