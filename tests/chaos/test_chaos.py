"""Short runs with four worker processes. `make chaos` is the long one."""

import subprocess
import sys

import pytest

from tests.chaos import faults, hosts
from tests.chaos.run import Plan, carry_out


def test_promises_and_flow_control_hold_through_every_kind_of_fault(tmp_path):
    report = carry_out(Plan(10_000, faults.mixed(len(faults.KINDS), seed=1)), tmp_path)
    assert report.failures == {}
    assert len(report.faults) == len(faults.KINDS)


@pytest.mark.slow
def test_flow_control_holds_across_processes_without_faults(tmp_path):
    assert carry_out(Plan(20_000, []), tmp_path).failures == {}


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["hosts", "failover", "supervised", "unfenced", "unchecked"])
def test_the_audit_finds_what_it_should(scenario):
    if scenario == "hosts" and subprocess.call(hosts.in_private_network(["true"])):
        pytest.skip("This user may not make network namespaces")
    subprocess.run([sys.executable, "-m", "tests.chaos", scenario], check=True)


@pytest.mark.slow
def test_the_audit_fails_without_flow_control(tmp_path):
    report = carry_out(Plan(30_000, [], without="flow-control"), tmp_path)
    assert report.failures.keys() >= {
        "unique: two jobs waiting under one key",
        "serial: out of order or overlapping",
        "limit: too many running",
        "limit: started too fast",
        "dependencies: ran before a parent",
        "fair shares: waited behind another tenant",
    }
