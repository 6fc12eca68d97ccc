"""Prometheus metrics: the queue's state from the database, and a worker's own attempts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from sqla_queue.base_queue import BaseQueue
from sqla_queue.extras import needs_extra
from sqla_queue.handling.context import JobContext
from sqla_queue.loggers import get_logger
from sqla_queue.monitoring import scrape
from sqla_queue.monitoring.attempts import outcomes, wrap_once
from sqla_queue.monitoring.formatting import describe_error
from sqla_queue.monitoring.sessions import each_schema, has_schemas, label_of, told_apart

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.metrics_core import Metric
    from prometheus_client.registry import Collector

__all__ = ["QueueCollector", "instrument"]

logger = get_logger("sqla_queue.metrics")

BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_LABELS = ("table", "queue", "task")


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
        wrap_once(queue, _Measuring(queue.table.fullname, _meters[registry]))


def is_instrumented(queue: BaseQueue) -> bool:
    return any(isinstance(hook, _Measuring) for hook in queue._definition.around)


def _families() -> dict[str, Metric]:
    return {
        name: Metric(
            f"sqla_queue_{name.removesuffix('_total')}",
            meaning,
            "counter" if name.endswith("_total") else "gauge",
        )
        for name, meaning in scrape.MEANINGS.items()
    }


class _Meters:
    def __init__(self, registry: CollectorRegistry) -> None:
        shared: dict[str, Any] = {"namespace": "sqla_queue", "registry": registry}
        self.attempts = Counter("attempts", "Attempts ended.", (*_LABELS, "outcome"), **shared)
        shared |= {"labelnames": _LABELS, "buckets": BUCKETS}
        self.duration = Histogram(
            "duration_seconds", "Time in the handler and its commit.", **shared
        )
        self.wait = Histogram("wait_seconds", "Time from due to started.", **shared)


_meters: WeakKeyDictionary[CollectorRegistry, _Meters] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Measuring:
    table: str
    meters: _Meters

    @contextmanager
    def __call__(self, ctx: JobContext[Any]) -> Iterator[None]:
        labels, raised = (self.table, ctx.queue, ctx.task), None
        self.meters.wait.labels(*labels).observe(max(0, time.time() - ctx.run_at.timestamp()))
        start = time.perf_counter()
        try:
            yield
        except BaseException as error:
            raised = error
            raise
        finally:
            self.meters.duration.labels(*labels).observe(time.perf_counter() - start)
            for outcome, jobs in outcomes(ctx, raised).items():
                self.meters.attempts.labels(*labels, outcome).inc(jobs)
