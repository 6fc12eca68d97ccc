"""The private names of prometheus-client still mean what `internals/prometheus.py` assumes."""

from prometheus_client import Histogram

from sqla_queue.internals.prometheus import observe_all


def test_observing_all_at_once_equals_observing_each():
    amounts = [7.0, 0.0, 1.0, 0.5, 2.0, 1.0, 1.5, 900.0]
    each, at_once = (Histogram("h", "H.", buckets=(1, 2, 4, 8), registry=None) for _ in range(2))
    for amount in amounts:
        each.observe(amount)
    observe_all(at_once, amounts)
    expected, found = (
        [sample for sample in histogram.collect()[0].samples if sample.name != "h_created"]
        for histogram in (each, at_once)
    )
    assert found == expected
