"""The two layouts on Citus, as stand-ins for a plain server and its scratch databases.

Citus is set up database by database, which is slow. So a test gets an empty schema instead, which
is the only one on its search path. Distributing the test application's tables would still take half
of a test's time, so tests that ask for those pass one schema on, for as long as none alters it.
"""

import os
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

from sqlalchemy import NullPool, create_engine, event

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
_SHAPE = """
    WITH own AS (SELECT * FROM pg_class WHERE relnamespace = %(schema)s::regnamespace
                 AND NOT relispartition)
    SELECT ARRAY(SELECT (oid, relname, reloptions, relacl, relrowsecurity)::text FROM own)
        || ARRAY(SELECT (attrelid, attname, a.xmin)::text
                 FROM pg_attribute a JOIN own ON oid = attrelid WHERE relkind IN ('r', 'p'))
        || ARRAY(SELECT c.oid::text FROM pg_constraint c JOIN own ON own.oid = conrelid)
        || ARRAY(SELECT t.oid::text FROM pg_trigger t JOIN own ON own.oid = tgrelid)
        || ARRAY(SELECT starelid::text FROM pg_statistic JOIN own ON oid = starelid)
        || ARRAY(SELECT oid::text FROM pg_proc WHERE pronamespace = %(schema)s::regnamespace)
        || ARRAY(SELECT oid::text FROM pg_type WHERE typnamespace = %(schema)s::regnamespace
                 AND typtype IN ('d', 'e'))
"""
_KEPT = "application"
run = SimpleNamespace(cluster=None, wants_tables=False, kept_shape=None)
"""This run's cluster, whether the present test asks for the application, and how that was made."""


@contextmanager
def temporary_postgres(*, settings):
    with citus_cluster(settings | _SETTINGS) as run.cluster:
        yield run.cluster.url


@contextmanager
def scratch_database(url):
    make = _application_schema if run.wants_tables else empty_schema
    with crashes_noticed(run.cluster), make(url, is_distributed=LAYOUT == IN_SCHEMA):
        yield url


@contextmanager
def empty_schema(url, *, is_distributed):
    schema = f"scratch_{next(_numbers)}"
    with connect(url) as connection:
        _drop_kept(connection)  # tests look tables up in the catalogue by their bare names
    with _new_schemas_dropped(url):
        with connect(url) as connection:
            _create_schema(connection, schema, is_distributed)
        yield schema


@contextmanager
def _application_schema(url, *, is_distributed):
    with connect(url) as connection:
        if run.kept_shape and run.kept_shape == _shape(connection):
            connection.execute(f"ALTER ROLE ALL SET search_path = {_KEPT}")
            tables = ", ".join(f"{_KEPT}.{name}" for name in Base.metadata.tables)
            connection.execute(f"TRUNCATE {tables} RESTART IDENTITY")
        else:
            _drop_kept(connection)
            _create_schema(connection, _KEPT, is_distributed)
            Base.metadata.create_all(create_engine(url, poolclass=NullPool))
            run.kept_shape = _shape(connection)
    with _new_schemas_dropped(url):
        yield


def _drop_kept(connection):
    connection.execute(f"DROP SCHEMA IF EXISTS {_KEPT} CASCADE")
    run.kept_shape = None


def _shape(connection):
    return sorted(connection.execute(_SHAPE, {"schema": _KEPT}).fetchone()[0])


def _create_schema(connection, schema, is_distributed):
    connection.execute(f"SET citus.enable_schema_based_sharding = {is_distributed}")
    connection.execute(f"CREATE SCHEMA {schema}")
    connection.execute(f"ALTER ROLE ALL SET search_path = {schema}")


@contextmanager
def _new_schemas_dropped(url):
    with connect(url) as connection:
        before = connection.execute(_SCHEMAS).fetchall()
    try:
        yield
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


def on(server, statement):
    with connect(server.url) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def distribute_application(connection):
    # Citus allows no foreign key from the coordinator's tables to distributed ones.
    connection.exec_driver_sql("ALTER TABLE emails DROP CONSTRAINT emails_order_id_fkey")
    for table in ("orders", "effects"):
        connection.exec_driver_sql(f"SELECT create_distributed_table('{table}', 'id')")


@event.listens_for(Base.metadata, "after_create")
def _after_create_all(_, connection, tables, **__):
    orders = Base.metadata.tables["orders"]
    if LAYOUT == ON_COORDINATOR and orders in tables and not connection.schema_for_object(orders):
        distribute_application(connection)
