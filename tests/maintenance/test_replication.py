"""Logical replication to a second server."""

from contextlib import ExitStack, contextmanager

import pytest

from sqla_queue.testing.postgres import PostgresServer, scratch_database
from tests.support.app import App, Base
from tests.support.maintaining import (
    count,
    findings,
    finished,
    maintain,
    old_partition,
    outside_transaction,
    partitions,
)
from tests.support.waiting import wait_until

VIA_ROOT = " WITH (publish_via_partition_root = true)"


@pytest.fixture(scope="module")
def servers():
    settings = {"fsync": "off", "wal_level": "logical", "wal_retrieve_retry_interval": "20ms"}
    with PostgresServer(settings=settings) as first, PostgresServer(settings=settings) as second:
        yield first, second


@pytest.fixture
def pair(servers):
    """The application on the publisher, and on the subscriber."""
    with ExitStack() as stack:
        apps = [App(stack.enter_context(scratch_database(each.url))) for each in servers]
        for app in apps:
            stack.callback(app.engine.dispose)
            Base.metadata.create_all(app.engine)
        yield apps


@contextmanager
def subscribed(app, replica, tables):
    if "IN SCHEMA" in tables and app.engine.dialect.server_version_info < (15,):
        pytest.skip("publishing a schema needs PostgreSQL 15")
    url = app.url
    address = {**url.query, "dbname": url.database, "user": url.username, "password": url.password}
    source = " ".join(f"{name}={value}" for name, value in address.items())
    app.sql(f"CREATE PUBLICATION feed FOR {tables}")
    outside_transaction(replica, f"CREATE SUBSCRIPTION feed CONNECTION '{source}' PUBLICATION feed")
    try:
        wait_until(lambda: not count(replica, "pg_subscription_rel WHERE srsubstate <> 'r'"))
        yield
    finally:
        outside_transaction(replica, "DROP SUBSCRIPTION feed")


def catch_up(app, replica):
    """Wait for a row of the application's own to arrive."""
    app.sql("INSERT INTO orders (email, receipts) VALUES ('', 0)")
    wait_until(lambda: count(replica, "orders") == count(app, "orders"), timeout=15)


@pytest.mark.parametrize(
    "tables",
    [
        "ALL TABLES",
        pytest.param("ALL TABLES" + VIA_ROOT, marks=pytest.mark.slow),
        pytest.param("TABLES IN SCHEMA public", marks=pytest.mark.slow),
        pytest.param("TABLES IN SCHEMA public" + VIA_ROOT, marks=pytest.mark.slow),
        pytest.param("TABLE orders, jobs, jobs_history", marks=pytest.mark.slow),
        pytest.param("TABLE orders, jobs, jobs_history" + VIA_ROOT, marks=pytest.mark.slow),
    ],
)
def test_replication_goes_on_while_jobs_finish_and_history_expires(pair, tables):
    app, replica = pair
    expired = old_partition(app, days_ago=20)
    old_partition(replica, days_ago=20)
    replica.sql("TRUNCATE jobs_history")
    with subscribed(app, replica, tables):
        for days in (-1, 0, 3, 30):
            finished(app, days_ago=days)
        task = app.jobs.task(name="quick")(lambda: None)
        app.enqueue(task.using(after=app.enqueue(task)))
        app.work()
        wait_until(lambda: not maintain(app.jobs).put_off)
        assert maintain(app.jobs).refused == []
        catch_up(app, replica)

        jobs = "SELECT id FROM jobs_history ORDER BY id"
        assert count(app, "jobs_history") == 5
        assert replica.sql(jobs) == [1, *app.sql(jobs)]  # a dropped partition stays on the replica
        assert count(replica, "jobs") == 0
        assert expired not in partitions(app)
        assert (len(partitions(app)) > 1) == (VIA_ROOT in tables)
        assert findings(app) == {}


def test_partitions_are_made_again_once_the_publication_is_gone(app):
    app.sql("CREATE PUBLICATION feed FOR ALL TABLES")
    finished(app, days_ago=1)
    assert maintain(app.jobs).done == []
    app.sql("DROP PUBLICATION feed")
    maintain(app.jobs)
    assert (count(app, "jobs_history_default"), count(app, "jobs_history")) == (0, 1)


def test_every_table_of_a_queue_has_a_replica_identity(app):
    maintain(app.jobs)
    lacking = (
        "SELECT relname FROM pg_class WHERE relkind = 'r' AND relname ~ '^(jobs|emails)' "
        "AND pg_get_replica_identity_index(oid) IS NULL"
    )
    assert app.sql(lacking) == []
