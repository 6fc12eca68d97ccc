"""The fault run on Citus: nodes and the coordinator crash, and tenants move, in both layouts."""

import os
import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest
from sqlalchemy import NullPool, create_engine

from sqla_queue.testing.postgres.citus import citus_cluster
from tests.chaos.fleet import Member
from tests.chaos.ledger import Ledger
from tests.chaos.tables import Base
from tests.citus.layouts import crashes_noticed
from tests.support.waiting import wait_until

CENTRAL = "central"
"""Its queue stays on the coordinator, and its application's tables are distributed by a column."""
SCHEMAS = [CENTRAL, "acme", "globex"]
KINDS = ["shared", "own", "child", "serial", "increment", "locked"]
"""Each transaction enqueues one job of each kind, and each of those writes one effect."""
LEASE = 3
BACKLOG = 100
JOBS_VARIABLE = "SQLA_QUEUE_TEST_CITUS_CHAOS_JOBS"
JOBS = int(os.environ.get(JOBS_VARIABLE, "1"))
"""The round of faults is repeated until so many jobs have committed."""

_BETWEEN_FAULTS = 80
"""The jobs that have to start after one fault before the next."""
_SETTINGS = {"citus.shard_count": "4", "citus.recover_2pc_interval": "1s", "max_connections": "300"}


def schema_of(transaction):
    return SCHEMAS[transaction % len(SCHEMAS)]


def create(cluster, schema):
    engine = create_engine(cluster.url, poolclass=NullPool)
    with engine.execution_options(schema_translate_map={None: schema}).begin() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        Base.metadata.create_all(connection)
        connection.exec_driver_sql(f"INSERT INTO {schema}.tallies VALUES (0, 0), (1, 0)")
    if schema != CENTRAL:
        cluster.query(f"SELECT citus_schema_distribute('{schema}')")
        return
    for table, key in {"receipts": "transaction", "tallies": "id", "effects": "id"}.items():
        cluster.query(f"SELECT create_distributed_table('{schema}.{table}', '{key}')")


def crash(server):
    server.stop("immediate")
    time.sleep(1)
    server.start()


def wait_for_starts(ledger):
    due = ledger.count_starts() + _BETWEEN_FAULTS
    wait_until(lambda: ledger.count_starts() > due)


def unfinished(cluster, schema):
    return cluster.query(
        f"SELECT task, status, last_error FROM {schema}.jobs WHERE status <> 'dead'"
    )


def audit(cluster, ledger, schema):
    """For each thing that must not happen, the cases of it. And how many jobs committed."""

    def noted(book):
        return {e["number"] for e in ledger.entries(book) if schema_of(e["number"]) == schema}

    receipts = {row[0] for row in cluster.query(f"SELECT transaction FROM {schema}.receipts")}
    effects = cluster.query(f"SELECT kind, number, started FROM {schema}.effects ORDER BY started")
    written, started = Counter(row[:2] for row in effects), {row[:2]: row[2] for row in effects}
    owed = {(kind, number) for kind in KINDS for number in receipts | noted("committed")}
    line = [number for kind, number, _ in effects if kind == "serial"]
    [(total,)] = cluster.query(f"SELECT sum(total) FROM {schema}.tallies")
    findings = {
        "lost": sorted(owed - written.keys()),
        "doubled effects": [job for job, times in written.items() if times > 1],
        "jobs without their transaction": sorted(written.keys() - owed),
        "rolled back, yet there": sorted(noted("rolled back") & receipts),
        "dead": cluster.query(f"SELECT task, last_error FROM {schema}.jobs WHERE status = 'dead'"),
        "stuck": unfinished(cluster, schema),
        "lost updates": 3 * len(receipts) - total,
        "out of order": [pair for pair in pairwise(line) if pair[0] > pair[1]],
        "ran before a parent": [
            number
            for (kind, number), at in started.items()
            if kind in ("shared", "own") and at > started.get(("child", number), at)
        ],
    }
    return {name: cases for name, cases in findings.items() if cases}, len(owed)


@pytest.mark.timeout(600 + JOBS // 2)
def test_the_promises_hold_through_crashes_and_moves(tmp_path):
    ledger = Ledger(tmp_path)
    with ExitStack() as stack:
        cluster = stack.enter_context(citus_cluster(_SETTINGS))
        stack.enter_context(crashes_noticed(cluster))
        for schema in SCHEMAS:
            create(cluster, schema)

        def start(name):
            arguments = ["tests.citus.chaos_app", name]
            route = SimpleNamespace(url=cluster.url)
            return stack.enter_context(Member(name, arguments, route, ledger, None))

        *workers, producer = map(start, ["worker 0", "worker 1", "producer"])
        faults = [
            lambda: crash(cluster.nodes[0]),
            lambda: cluster.move("acme"),
            lambda: crash(cluster.coordinator),
            lambda: (workers[0].kill(), workers[0].start()),
            lambda: cluster.move("globex"),
            lambda: crash(cluster.nodes[1]),
            lambda: crash(cluster.coordinator),
        ]
        rounds = 0
        while len(KINDS) * len(ledger.entries("committed")) < JOBS or not rounds:
            rounds += 1
            for fault in faults:
                wait_for_starts(ledger)
                fault()
        wait_for_starts(ledger)
        ledger.note("faults over")
        wait_until(lambda: producer.has_finished)
        deadline = time.monotonic() + 120
        while any(unfinished(cluster, s) for s in SCHEMAS) and time.monotonic() < deadline:
            time.sleep(0.5)
        assert [each.process.poll() for each in workers] == [None, None]
        cluster.query("SELECT recover_prepared_transactions()")
        results = {schema: audit(cluster, ledger, schema) for schema in SCHEMAS}
    committed = {schema: jobs for schema, (_, jobs) in results.items()}
    print(f"{committed} jobs committed, through {rounds * len(faults)} faults")
    assert {schema: found for schema, (found, _) in results.items() if found} == {}
    assert all(committed.values())
