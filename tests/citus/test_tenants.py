"""Distributed schemas: each node carries its tenants, and a tenant can move."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy import (
    JSON,
    Double,
    Enum,
    Interval,
    LargeBinary,
    Numeric,
    String,
    Text,
    TypeDecorator,
    update,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.orm import DeclarativeBase, mapped_column

from sqla_queue import Context, JobMixin, JobQueue, Locked
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.maintenance import bloat
from sqla_queue.maintenance.maintainer import Maintainer
from sqla_queue.monitoring.doctor import diagnose
from sqla_queue.schema import columns_of
from sqla_queue.testing.postgres.scratch import connect
from sqla_queue.worker.maintenance import maintain
from tests.citus.layouts import on
from tests.support.app import Effect, Job, Order
from tests.support.waiting import PATIENCE, wait_until


@pytest.fixture
def write(tenants):
    @tenants.jobs.task(backoff=0)
    def write(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    return write


def numbered(numbers):
    return [{"number": number} for number in numbers]


def test_one_worker_serves_tenants_on_both_nodes(tenants, write):
    tenants.call("globex", tenants.jobs.schedule, "often", write, every=1, arguments={"number": 9})
    with tenants.jobs.worker():
        tenants.enqueue_many("acme", write.using(serial="one"), numbered(range(5)))
        tenants.add("initech")
        tenants.enqueue("initech", write.using(delay=0.2), 7)
        wait_until(lambda: tenants.effects("acme") == [0, 1, 2, 3, 4])
        wait_until(lambda: tenants.effects("initech") == [7])
        wait_until(lambda: tenants.effects("globex")[:2] == [9, 9])


def test_a_node_that_is_down_stops_only_its_own_tenants(cluster, tenants, write, caplog):
    node = cluster.node_of("acme")
    with tenants.jobs.worker():
        tenants.enqueue("acme", write, 0)
        wait_until(lambda: tenants.effects("acme") == [0])
        tenants.enqueue("acme", write.using(delay=1), 1)
        node.stop("fast")
        wait_until(lambda: "Skipping the jobs in schema 'acme'" in caplog.text)
        tenants.engine.dispose()
        tenants.enqueue("globex", write, 2)
        wait_until(lambda: tenants.counts("globex") == {"done": 1})
        assert tenants.effects("globex") == [2]
        node.start()
        wait_until(lambda: tenants.effects("acme") == [0, 1])


def test_no_feature_needs_another_tenants_node(cluster, tenants, write):
    jobs, call = tenants.jobs, partial(tenants.call, "globex")
    shipped = jobs.topic("shipped", int, key=str)

    @shipped.subscriber(group="stock")
    def restock(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    @jobs.task(max_attempts=2, backoff=0)
    def fail():
        raise ValueError

    @jobs.task
    def approve(ctx: Context):
        ctx.step("first", lambda: ctx.session.add(Effect(number=4)))
        ctx.run("child", write, ctx.wait_for("number", int, timeout=PATIENCE))

    cluster.node_of("acme").stop("fast")
    tenants.engine.dispose()
    with jobs.worker():
        with tenants.session("globex") as session, session.begin():
            first = session.enqueue(write.using(unique=True), 0)
            session.enqueue_many(write.using(serial="a", after=first), numbered([1, 2]))
            session.publish(shipped, 3)
            waiting, dying = session.enqueue(approve), session.enqueue(fail.using(serial="b"))
            orphan = session.enqueue(write.using(after=dying), -1)
            unwanted = session.enqueue(write.using(delay=3600, serial="c"), -2)
        call(jobs.send, "number", 5, to=waiting)
        call(jobs.cancel, unwanted)
        wait_until(lambda: tenants.counts("globex") == {"done": 6, "dead": 2, "cancelled": 1})
        assert (call(jobs.discard, orphan), call(jobs.retry, dying)) == (1, 1)
        call(jobs.schedule, "often", write, every=1, arguments={"number": 6})
        wait_until(lambda: tenants.effects("globex")[:7] == list(range(7)))


def test_history_has_each_value_as_the_job_had_it(tenants):
    """On Citus, a finished job's row passes through the worker as text."""

    class Own(DeclarativeBase):
        pass

    class Document(TypeDecorator):
        impl, cache_ok = Text().with_variant(JSON(), "postgresql"), True

    class Wide(JobMixin, Own):
        __tablename__ = "wide"
        document = mapped_column("a document", Document)
        json_null, sql_null, json_text = (mapped_column(JSONB) for _ in range(3))
        words, raw = mapped_column(ARRAY(String(9))), mapped_column(LargeBinary)
        exact, inexact = mapped_column(Numeric), mapped_column(Double)
        span, size = mapped_column(Interval), mapped_column(Enum("S", "L", name="size"))

    queue = JobQueue(Wide, engine := tenants.engine_of("acme"))
    queue.task(name="noop")(lambda: None)
    Own.metadata.create_all(engine)
    columns = '"a document", json_null, sql_null, json_text, words, raw, exact, inexact, span, size'
    tenants.sql(
        f"INSERT INTO acme.wide (task, {columns}) VALUES ('noop', "
        r"""'{"b": 1,  "a": "é\\"}', 'null', NULL, '"1"', '{"a,\"b",NULL,"NULL"}', '\x00ff', """
        "1.10000000000000000001, 0.30000000000000004, '1 month -1 second', 'L')"
    )
    as_text = f"SELECT CAST(ROW({columns}) AS text) FROM acme.wide"
    before = tenants.sql(as_text)
    queue.worker(burst=True).run()
    assert tenants.sql(f"{as_text}_history") == before


def test_a_tenant_moves_while_its_jobs_run(cluster, tenants):
    @tenants.jobs.task(backoff=0)
    def count(ctx: Context, order: Order, number: int):
        order.receipts += 1
        ctx.session.add(Effect(number=number))

    with tenants.session("acme") as session, session.begin():
        session.add(order := Order())
    before, sent = cluster.node_of("acme"), 0
    with tenants.jobs.worker(), ThreadPoolExecutor() as thread:
        moving, after = thread.submit(cluster.move, "acme"), 10
        while after := after - moving.done():
            tenants.enqueue("acme", count.using(serial=sent % 3), order, sent)
            sent += 1
            wait_until(lambda n=sent: len(tenants.effects("acme")) > n - 10)
        moving.result()
        wait_until(lambda: tenants.counts("acme") == {"done": sent})
    assert cluster.node_of("acme") is not before
    assert tenants.effects("acme") == list(range(sent))
    assert tenants.sql("SELECT receipts FROM acme.orders") == [sent]


def test_a_move_does_not_take_a_locked_row_from_its_handler(cluster, tenants):
    has_read, may_write = threading.Event(), threading.Event()

    @tenants.jobs.task
    def count(order: Locked[Order]):
        receipts = order.receipts
        has_read.set()
        assert may_write.wait(PATIENCE)
        order.receipts = receipts + 1

    def move_and_count():
        # Logical replication would wait for the handler before it had even begun to copy.
        cluster.move("acme", "block_writes")
        with tenants.session("acme") as session, session.begin():
            session.execute(update(Order).values(receipts=Order.receipts + 1))

    with tenants.session("acme") as session, session.begin():
        session.add(order := Order())
        session.enqueue(count, order)
    waits = (
        "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query ~ 'schema_move'"
    )
    with tenants.jobs.worker(), ThreadPoolExecutor() as thread:
        assert has_read.wait(PATIENCE)
        moving = thread.submit(move_and_count)
        wait_until(lambda: moving.done() or cluster.query(waits))
        may_write.set()
        moving.result()
        wait_until(lambda: tenants.counts("acme") == {"done": 1})
    assert tenants.sql("SELECT receipts FROM acme.orders") == [2]


def maintained(tenants):
    engine = tenants.engine_of("acme")
    database = ServiceConnection(engine, "maintenance", timeout=PATIENCE)
    report = maintain(Maintainer(engine, database, columns_of(Job), PATIENCE, on_request=True))
    database.close()
    assert report.refused == []
    return report.done


def diagnosis(tenants):
    with tenants.session("acme") as session:
        found = diagnose(session, JobQueue(Job, tenants.engine_of("acme")))
    assert not [each for each in found.unseen if each.startswith("Could not")]
    return {each.code for each in found.findings}, {
        each.name: each.values for each in found.readings
    }


def test_history_is_partitioned_and_expires(tenants):
    def finished(days_ago):
        when = f"now() - interval '{timedelta(days=days_ago)}'"
        tenants.sql(f"INSERT INTO acme.jobs_history (id, finished_at) VALUES ({days_ago}, {when})")

    for days_ago in (0, 2, 30):
        finished(days_ago)
    tenants.sql(
        "CREATE TABLE acme.jobs_history_20200101_000000 PARTITION OF acme.jobs_history "
        "FOR VALUES FROM ('2020-01-01') TO ('2020-01-02')"
    )
    assert "Dropped partition jobs_history_20200101_000000" in maintained(tenants)
    assert tenants.sql("SELECT id FROM acme.jobs_history ORDER BY id") == [0, 2]
    assert tenants.sql("TABLE acme.jobs_history_default") == []


def test_the_doctor_and_maintenance_see_the_table_on_its_node(cluster, tenants, write, monkeypatch):
    monkeypatch.setattr(bloat, "SMALLEST_BLOAT", 2**18)
    tenants.sql("ALTER TABLE acme.jobs SET (autovacuum_enabled = off)")
    tenants.enqueue_many("acme", write, numbered(range(20_000)))
    tenants.sql("DELETE FROM acme.jobs")
    tenants.engine.dispose()  # a backend reports its counts when it ends
    wait_until(lambda: diagnosis(tenants)[1]["dead_tuples"]["dead"] >= 20_000)
    cluster.query("VACUUM ANALYZE acme.jobs")

    findings, readings = diagnosis(tenants)
    assert findings >= {"table_bloat", "index_bloat"}
    assert readings["citus"] == {"node": f"127.0.0.1:{cluster.node_of('acme').port}"}
    assert "Rebuilt index jobs_claim" in maintained(tenants)
    assert diagnosis(tenants)[0] == {"autovacuum_off"}

    tenants.sql("DROP INDEX acme.jobs_claim")
    assert diagnosis(tenants)[0] >= {"schema_drift", "bad_claim_plan"}


def test_what_an_interrupted_rebuild_leaves_on_the_node_is_dropped(cluster, tenants):
    node = cluster.node_of("acme")
    [shard] = tenants.sql(
        "SELECT shardid FROM pg_dist_shard WHERE logicalrelid = 'acme.jobs'::regclass"
    )
    invalid = "SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid"
    with connect(node.url) as writer, writer.transaction(), connect(cluster.url) as rebuilder:
        writer.execute("SET citus.enable_manual_changes_to_shards = on")
        writer.execute(f"DELETE FROM acme.jobs_{shard}")
        with ThreadPoolExecutor() as thread:
            rebuild = thread.submit(rebuilder.execute, "REINDEX INDEX CONCURRENTLY acme.jobs_claim")
            assert wait_until(lambda: on(node, invalid)) == [(f"acme.jobs_claim_{shard}_ccnew",)]
            on(node, "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query ~ '^REINDEX'")
            assert rebuild.exception()
    assert f"Dropped unfinished index jobs_claim_{shard}_ccnew" in maintained(tenants)
    assert on(node, invalid) == cluster.query(invalid) == []
