"""`sqla-queue worker --metrics-port`, alone and under a supervisor."""

import re
import socket
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_until

APPLICATION = """
from prometheus_client import CollectorRegistry, Counter, Gauge
from sqla_queue.monitoring import prometheus
from tests.faults.workload import jobs

sold, open_tills = Counter("sold", "Sold."), Gauge("tills", "Open.", multiprocess_mode="livesum")
open_tills.set(1)
jobs.task(name="sell")(lambda: sold.inc())
"""


def total(worker, name):
    worker.said("Serving metrics at")
    [address] = re.findall(r"Serving metrics at (\S+)", worker.output)
    with build_opener(ProxyHandler({})).open(address) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    return sum(each.value for family in families for each in family.samples if each.name == name)


@pytest.mark.parametrize(
    ("options", "processes", "more"),
    [
        ([], 1, ""),
        (["--processes", 2], 2, "prometheus.instrument(jobs, registry=CollectorRegistry())"),
        (["--max-jobs", 2, "--concurrency", 1], 1, "prometheus.instrument(jobs)"),
    ],
)
def test_one_address_serves_all_processes(app, run, tmp_path, options, processes, more):
    (tmp_path / "shop.py").write_text(APPLICATION + more)
    worker = run("worker", "--metrics-port", 0, *options, application="shop:jobs")
    worker.started(processes)
    app.sql("INSERT INTO jobs (task) SELECT 'sell' FROM generate_series(1, 5)")
    wait_until(lambda: app.counts() == {"done": 5})

    wait_until(lambda: total(worker, "sqla_queue_attempts_total") >= 5)
    assert total(worker, "sqla_queue_attempts_total") == total(worker, "sold_total") == 5
    wait_until(lambda: total(worker, "tills") == processes)


def test_a_port_that_is_taken_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        worker = run("worker", "--processes", 2, "--metrics-port", taken.getsockname()[1])
        assert worker.exit_code() == 1
    assert "Choose another --metrics-port" in worker.output
    assert "Traceback" not in worker.output
