"""A worker's counters and spans say which tenant a job belongs to."""

from prometheus_client import CollectorRegistry

from sqla_queue import Context
from sqla_queue.monitoring import prometheus, tracing
from tests.monitoring.test_hooks import Traces, value


def test_counters_name_a_bounded_number_of_schemas_and_spans_name_all(tenants, monkeypatch):
    monkeypatch.setattr(prometheus, "MOST_SCHEMAS", 2)
    for name in ("cog", "dyne"):
        tenants.add(name)
    registry, traces = CollectorRegistry(), Traces()
    prometheus.instrument(tenants.jobs, registry=registry)
    tracing.instrument(tenants.jobs, tracer_provider=traces.provider)

    @tenants.jobs.task(name="pack")
    def pack(ctx: Context):
        ctx.step("weigh", int)

    for name in tenants.names:
        with tenants.session(name) as session, session.begin():
            session.enqueue(pack)
    tenants.jobs.worker(burst=True).run()

    samples = [sample for family in registry.collect() for sample in family.samples]
    counts = {s.labels["schema"]: s.value for s in samples if s.name.endswith("attempts_total")}
    assert counts.pop("(other)") == 2
    assert list(counts.values()) == [1, 1]
    assert set(counts) < set(tenants.names)
    assert value(registry, "duration_seconds_count", queue="default", task="pack") == 4
    for name in ("process default", "step weigh"):
        found = [span.attributes["sqla_queue.schema"] for span in traces.named(name)]
        assert sorted(found) == sorted(tenants.names)
