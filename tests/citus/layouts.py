"""The two layouts on Citus, as stand-ins for a plain server and its scratch databases.

Citus is set up database by database, which is slow. So a test gets an empty schema instead, which
is the only one on its search path.
"""

import os
from contextlib import contextmanager
from itertools import count

from sqlalchemy import event

from sqla_queue.testing.postgres.citus import citus_cluster
from sqla_queue.testing.postgres.scratch import connect
from tests.support.app import Base

LAYOUTS = ON_COORDINATOR, IN_SCHEMA = "coordinator", "schema"
LAYOUT_VARIABLE = "SQLA_QUEUE_TEST_CITUS_LAYOUT"
LAYOUT = os.environ.get(LAYOUT_VARIABLE)

_SETTINGS = {"citus.shard_count": "4", "max_prepared_transactions": "200", "max_connections": "200"}
_END_CONNECTIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
"""
_SCHEMAS = "SELECT oid::regnamespace::text FROM pg_namespace WHERE nspname !~ '^pg_'"
_numbers = count()
running = []
"""The cluster of this run."""


@contextmanager
def temporary_postgres(*, settings):
    with citus_cluster(settings | _SETTINGS) as cluster:
        running.append(cluster)
        yield cluster.url
        running.pop()


@contextmanager
def scratch_database(url):
    with crashes_noticed(running[0]), empty_schema(url, is_distributed=LAYOUT == IN_SCHEMA):
        yield url


@contextmanager
def empty_schema(url, *, is_distributed):
    schema = f"scratch_{next(_numbers)}"
    with connect(url) as connection:
        before = connection.execute(_SCHEMAS).fetchall()
        connection.execute(f"SET citus.enable_schema_based_sharding = {is_distributed}")
        connection.execute(f"CREATE SCHEMA {schema}")
        connection.execute(f"ALTER ROLE ALL SET search_path = {schema}")
    try:
        yield schema
    finally:
        with connect(url) as connection:
            connection.execute(_END_CONNECTIONS)
            connection.execute("SELECT recover_prepared_transactions()")
            for (made,) in set(connection.execute(_SCHEMAS)).difference(before):
                connection.execute(f"DROP SCHEMA {made} CASCADE")


@contextmanager
def crashes_noticed(cluster):
    """A server comes back from a crash by itself, and a worker may get over that unnoticed."""
    starts = [len(server.log()) for server in cluster.servers]
    try:
        yield
    finally:
        for server, start in zip(cluster.servers, starts, strict=True):
            _, crash, details = server.log()[start:].partition("was terminated by signal")
            assert not crash, f"A server has crashed with signal{details[:1500]}"


def distribute_application(connection):
    # Citus allows no foreign key from the coordinator's tables to distributed ones.
    connection.exec_driver_sql("ALTER TABLE emails DROP CONSTRAINT emails_order_id_fkey")
    for table in ("orders", "effects"):
        connection.exec_driver_sql(f"SELECT create_distributed_table('{table}', 'id')")


@event.listens_for(Base.metadata, "after_create")
def _after_create_all(_, connection, tables, **__):
    if LAYOUT == ON_COORDINATOR and Base.metadata.tables["orders"] in tables:
        distribute_application(connection)
