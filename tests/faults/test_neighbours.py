"""One tenant's load or trouble costs no other tenant a job."""

import threading
from functools import partial

import pytest
from sqlalchemy import select

from sqla_queue import ArgumentError, Context
from sqla_queue.db.tenant_check import TenantCheck
from sqla_queue.worker import coordinator
from sqla_queue.worker.tenants import roster, rota
from tests.support.app import Effect
from tests.support.tenants import Tenants
from tests.support.waiting import PATIENCE, wait_until


@pytest.fixture
def tenants(url, monkeypatch):
    monkeypatch.setattr(roster, "_ASK_EVERY", 0.2)
    tenants = Tenants(url, "acme", "bolt")
    yield tenants
    tenants.engine.dispose()


def test_a_tenant_with_a_running_job_gets_its_turn_in_a_long_line(tenants, monkeypatch):
    monkeypatch.setattr(rota, "_LONG_LINE", 0)
    tenants.add("cove")
    busy, started, may_end = set(), threading.Event(), threading.Event()
    slow = tenants.jobs.task(name="slow")(lambda: started.set() or may_end.wait(2 * PATIENCE))
    release = tenants.jobs.task(name="release")(lambda: may_end.set())

    @tenants.jobs.task
    def endless(ctx: Context):
        busy.add(ctx.schema)
        ctx.session.enqueue(endless)

    with tenants.jobs.worker(concurrency=2, grace=0):
        tenants.enqueue("acme", slow)
        assert started.wait(PATIENCE)
        for name in ("bolt", "cove"):
            tenants.enqueue_many(name, endless, [{}] * 50)
        wait_until(lambda: len(busy) == 2)
        tenants.enqueue("acme", release)
        assert may_end.wait(PATIENCE)


def test_a_tenant_that_returns_to_the_list_goes_on_with_its_backlog(tenants):
    may_end, has_ended = threading.Event(), threading.Event()
    slow = tenants.jobs.task(name="slow")(lambda: may_end.wait(PATIENCE))
    tenants.enqueue_many("acme", slow, [{}] * 5)
    # One slot stays taken, so the worker keeps what it knows of the tenant while that is away.
    long = tenants.jobs.task(name="long", priority=10)(lambda: has_ended.wait(2 * PATIENCE))
    tenants.enqueue("acme", long)
    with tenants.jobs.worker(concurrency=2, grace=0):
        wait_until(lambda: tenants.counts("acme").get("processing") == 2)
        tenants.names.remove("acme")
        tenants.add("cove")
        wait_until(lambda: tenants.call("cove", tenants.jobs.workers))
        may_end.set()
        wait_until(lambda: tenants.counts("acme").get("done") == 1)
        tenants.names.append("acme")
        wait_until(lambda: tenants.counts("acme").get("done") == 5)
        has_ended.set()


def test_a_worker_that_skips_one_tenant_keeps_its_transactions_in_the_others(tenants, monkeypatch):
    runs, may_end, looks = [], threading.Event(), []

    @tenants.jobs.task(max_attempts=1)
    def slow(ctx: Context):
        ctx.session.execute(select(Effect))
        runs.append(ctx.schema)
        may_end.wait(PATIENCE)
        ctx.session.add(Effect(number=1))

    end = coordinator.Coordinator._end_silent_workers_transactions
    monkeypatch.setattr(
        coordinator.Coordinator,
        "_end_silent_workers_transactions",
        lambda *arguments: (end(*arguments), looks.append(None))[0],
    )
    job = tenants.enqueue("bolt", slow)
    with tenants.jobs.worker(schemas=["bolt"]):
        wait_until(lambda: runs)
        # What a worker leaves behind in a schema that it has had to skip for a while.
        tenants.sql(
            "INSERT INTO acme.jobs_registry (kind, name, data, updated_at) "
            "SELECT kind, name, data || '{\"lease\": 0}', now() - interval '1 second' "
            "FROM bolt.jobs_registry WHERE kind = 'worker'"
        )
        tenants.sql("INSERT INTO acme.jobs (task, payload) VALUES ('other', '{}')")
        with tenants.session("acme") as session, session.begin():
            session.claim(tenants.jobs.model, lease=0.1)
        with tenants.jobs.worker(schemas=["acme"]):
            is_silent = "SELECT now() - min(updated_at) > '5 s' FROM acme.jobs_registry WHERE "
            wait_until(lambda: tenants.sql(f"{is_silent} kind = 'worker'")[0])
            looks.clear()
            wait_until(lambda: len(looks) > 1)
        may_end.set()
        tenants.call("bolt", tenants.jobs.wait, job)
    assert (runs, tenants.effects("bolt")) == (["bolt"], [1])


def test_an_unusable_name_from_the_function_stops_no_other_tenant(tenants, caplog):
    tenants.enqueue("acme", tenants.jobs.task(name="plain")(lambda: None))
    tenants.names += [None, "x" * 64]
    tenants.work()
    tenants.work()
    assert tenants.counts("acme") == {"done": 1}
    assert caplog.text.count("printable text, not None") == 1
    assert caplog.text.count("at most 63 bytes") == 1
    tenants.names[:] = [("acme",), ("bolt",)]
    with pytest.raises(ArgumentError, match="printable text"):
        tenants.work()


def test_a_schema_that_is_dropped_while_it_is_checked_condemns_none_like_it(tenants):
    check = TenantCheck(tenants.jobs._columns)
    with tenants.engine.connect() as connection:
        shapes = check.shapes(connection, tenants.names)
    tenants.drop("acme")
    problem = {
        name: partial(check.problem, name, shapes[name], tenants.engine_of(name).connect)
        for name in tenants.names
    }
    assert "does not exist" in problem["acme"]()
    assert problem["bolt"]() is None
