"""The two layouts on Citus, as stand-ins for a plain server and its scratch databases.

Citus is set up database by database, which is slow. So a test gets an empty schema instead, which
is the only one on its search path.
"""

import os
from contextlib import contextmanager
from itertools import count

from sqlalchemy import event, text

from sqla_queue.testing.postgres.citus import citus_cluster
from sqla_queue.testing.postgres.scratch import connect
from tests.support.app import Base

LAYOUTS = ON_COORDINATOR, IN_SCHEMA = "coordinator", "schema"
LAYOUT = os.environ.get("SQLA_QUEUE_TEST_CITUS_LAYOUT")

_SETTINGS = {"citus.shard_count": "4", "citus.recover_2pc_interval": "1s", "max_connections": "200"}
_numbers = count()
running = []
"""The cluster of this run."""


@contextmanager
def temporary_postgres(*, settings):
    with citus_cluster({**settings, **_SETTINGS}) as cluster:
        running.append(cluster)
        yield cluster.url
        running.pop()


@contextmanager
def scratch_database(server_url):
    schema = f"tenant_{next(_numbers)}"
    with connect(server_url) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        if LAYOUT == IN_SCHEMA:
            connection.execute(f"SELECT citus_schema_distribute('{schema}')")
        connection.execute(f"ALTER ROLE ALL SET search_path = {schema}")
    logged = [len(server.log()) for server in running[0].servers]
    try:
        yield server_url
    finally:
        with connect(server_url) as connection:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            connection.execute(f"DROP SCHEMA {schema} CASCADE")
    for server, start in zip(running[0].servers, logged, strict=True):
        assert "was terminated by signal" not in server.log()[start:], "A server has crashed"


@event.listens_for(Base.metadata, "after_create")
def _distribute_application(_, connection, tables, **__):
    if LAYOUT == ON_COORDINATOR and Base.metadata.tables["orders"] in tables:
        # Citus allows no foreign key from the coordinator's tables to distributed ones.
        connection.execute(text("ALTER TABLE emails DROP CONSTRAINT emails_order_id_fkey"))
        for table in ("orders", "effects"):
            connection.execute(text(f"SELECT create_distributed_table('{table}', 'id')"))
