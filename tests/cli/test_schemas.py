"""Commands on a queue's tenants, and on several servers' tables of one name."""

import sys
from types import ModuleType

import pytest

from sqla_queue import Abort
from sqla_queue.monitoring.sessions import monitoring_engine
from sqla_queue.testing.postgres import scratch_database
from tests.support.app import App, Base
from tests.support.tenants import Tenants


def fail():
    raise Abort("no")


@pytest.fixture
def saas(monkeypatch):
    monkeypatch.setitem(sys.modules, "saas", module := ModuleType("saas"))
    return module


@pytest.fixture
def tenants(url, saas):
    tenants = Tenants(url, "acme", "Bolt")
    saas.jobs, task = tenants.jobs, tenants.jobs.task(fail)
    for name in ("acme", "Bolt", "Bolt"):
        tenants.enqueue(name, task)
    tenants.work()
    yield tenants
    tenants.engine.dispose()
    monitoring_engine(tenants.jobs).dispose()


def of_each(documents, field):
    return [(each["table"], each[field]) for each in documents]


def test_commands_act_on_every_tenant_or_on_those_named(cli, tenants):
    assert of_each(cli.json("dead", "saas"), "count") == [("Bolt.jobs", 2), ("acme.jobs", 1)]
    assert [each["schema"] for each in cli.json("list", "saas")] == ["Bolt", "Bolt", "acme"]
    assert "acme.jobs:" in cli("list", "saas").stdout
    assert cli.json("show", "saas", 2, "--schema", "bolt")["id"] == 2
    for words in (("retry", "saas", 1), ("enqueue", "saas", "fail"), ("list", "saas", "--ids")):
        assert "--schema (Bolt, acme)" in cli.error(*words)
    assert "Did you mean acme?" in cli.error("status", "saas", "--schema", "acne")
    assert "--schema (Bolt, acme)" in cli.error("send", "saas", "go", "--to", 1)
    assert cli.json("send", "saas", "go", "--to", 2, "--schema", "bolt")["count"] == 1

    assert cli.json("retry", "saas", 1, "--schema", "acme")["count"] == 1
    assert of_each(cli.json("retry", "saas", "--all"), "count") == [
        ("Bolt.jobs", 2),
        ("acme.jobs", 0),
    ]
    cli("pause", "saas", "--schema", "acme")
    cli("enqueue", "saas", "fail", "--schema", "acme")
    assert of_each(cli.json("status", "saas"), "paused") == [
        ("Bolt.jobs", []),
        ("acme.jobs", ["*"]),
    ]
    assert [tenants.counts(name) for name in tenants.names] == [{"pending": 2}] * 2
    tenants.add("new")
    maintained = cli.json("maintain", "saas")
    assert list(maintained) == ["Bolt.jobs", "acme.jobs", "new.jobs"]
    assert "Created partition" in str(maintained["new.jobs"])


def test_a_missing_tenant_is_reported_and_the_others_are_served(cli, tenants):
    tenants.names.append("gone")
    assert "skipped gone.jobs: The schema does not exist" in cli("status", "saas").stderr
    assert "skipped gone.jobs" in cli("retry", "saas", "--all", code=1).stderr
    assert tenants.counts("acme") == {"pending": 1}
    diagnoses = {each["table"]: each for each in cli.json("doctor", "saas", code=1)["queues"]}
    drifted = [table for table, each in diagnoses.items() if "schema_drift" in str(each)]
    assert drifted == ["gone.jobs"]
    assert "gone.jobs\ncritical" in cli("doctor", "saas", code=1).stdout
    metrics = cli("metrics", "saas").stdout.splitlines()
    assert 'sqla_queue_up{schema="gone",table="jobs"} 0.0' in metrics
    assert 'sqla_queue_jobs{queue="default",schema="Bolt",state="due",table="jobs"} 2.0' in metrics
    assert sum(line.startswith("sqla_queue_connections{") for line in metrics) == 1
    cli("health", "saas", code=1)
    with tenants.jobs.worker(name="one"):
        assert cli.json("health", "saas")["workers"] == ["one"]
        assert of_each(cli.json("workers", "saas"), "name") == [("jobs", "one")]


def test_tables_of_one_name_on_several_servers_are_told_apart(cli, app, server_url, saas):
    with scratch_database(server_url) as url:
        Base.metadata.create_all((other := App(url)).engine)
        saas.shards = lambda: [app.jobs, other.jobs]
        for each in (app, other):
            each.enqueue(each.jobs.task(fail))
            each.work()
        both = "saas:shards()"
        assert of_each(cli.json("dead", both), "count") == [("jobs", 1), ("jobs-2", 1)]
        assert f"jobs-2 in {url.host or ''}/{url.database}" in cli.error("retry", both, 1)
        cli("retry", both, 1, "--table", "jobs-2")
        assert (app.counts(), other.counts()) == ({"dead": 1}, {"pending": 1})
        cli("pause", both)
        assert of_each(cli.json("status", both), "paused") == [("jobs", ["*"]), ("jobs-2", ["*"])]
        assert "has schemas=" in cli.error("status", both, "--schema", "acme")
        for each in (app, other):
            monitoring_engine(each.jobs).dispose()
        other.engine.dispose()
