"""`sqla-queue maintain` and `sqla-queue doctor`."""

import json
import sys
from types import ModuleType

import pytest
from click.testing import CliRunner

from sqla_queue.cli import main
from tests.support.maintaining import count, finished, open_transaction, partitions, queue_keeping


@pytest.fixture
def run(app, monkeypatch):
    module = ModuleType("clinic")
    module.jobs, module.emails = app.jobs, app.emails
    monkeypatch.setitem(sys.modules, "clinic", module)
    return lambda *arguments: CliRunner().invoke(main, arguments)


def test_doctor_fails_until_maintain_has_mended_what_it_found(app, run):
    finished(app, days_ago=0)
    sick = run("doctor", "clinic")
    assert sick.exit_code == 1
    assert "warning: jobs_history has no partition for now" in sick.output
    document = json.loads(run("doctor", "clinic:jobs", "--json").output)
    assert document["healthy"] is document["queues"][0]["advises_broker"] is False
    assert document["queues"][0]["findings"][0]["code"] == "missing_partition"

    mended = run("maintain", "clinic")
    assert mended.exit_code == 0
    assert "jobs: Created partition jobs_history_2" in mended.output
    assert "emails: Nothing to do" in mended.output
    healthy = run("doctor", "clinic")
    assert (healthy.exit_code, healthy.output.count("No findings")) == (0, 2)


def test_doctor_takes_a_limit_and_prints_names_as_text(app, run):
    app.sql("INSERT INTO jobs (task, queue) VALUES ('a', :queue)", queue="[red]\x1b[2J")
    output = run("doctor", "clinic:jobs", "--max-wait", "1ms").output
    assert "No live worker takes queue [red]\\x1b[2J" in output


def test_maintain_fails_if_it_had_to_put_something_off(app, run):
    with open_transaction(app.engine, "SELECT FROM jobs_history"):
        result = run("maintain", "clinic:jobs", "--json")
    assert result.exit_code == 1
    assert json.loads(result.output)["jobs"]["put_off"]


def test_maintain_shortens_what_another_service_chose_only_when_told_to(app, run):
    queue_keeping(app.engine, True)
    finished(app, days_ago=60)
    assert (run("maintain", "clinic").exit_code, count(app, "jobs_history")) == (0, 1)
    assert "kept for ever" in run("doctor", "clinic:jobs").output
    assert run("maintain", "clinic", "--shorten-history").exit_code == 0
    assert count(app, "jobs_history") == 0
    assert "kept for ever" not in run("doctor", "clinic:jobs").output


def test_maintain_hands_over_to_partman(app, run, install):
    install("pg_partman", "partman")
    result = run("maintain", "clinic", "--partman", "--statement-timeout", "20s")
    assert (result.exit_code, "pg_partman manages jobs_history" in result.output) == (0, True)
    assert all("_p2" in name for name in partitions(app)[1:])
