"""Citus's own tests share a cluster, whose servers they may crash and must start again."""

import pytest
from sqlalchemy.schema import CreateSchema

from sqla_queue.testing.postgres.citus import citus_cluster
from tests.citus.layouts import crashes_noticed, distribute_application, empty_schema
from tests.support.app import App, Base
from tests.support.tenants import Tenants

# Only a test recovers the commits that a crash has cut short, so that it can look at them first.
SETTINGS = {"citus.shard_count": "4", "citus.recover_2pc_interval": "-1"}


@pytest.fixture(scope="session")
def shared_cluster():
    with citus_cluster(SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    with crashes_noticed(shared_cluster):
        yield shared_cluster


@pytest.fixture
def url(cluster):
    with empty_schema(cluster.url, is_distributed=False):
        yield cluster.url
        for server in cluster.servers:
            server.start()
        cluster.query("SELECT recover_prepared_transactions()")


@pytest.fixture
def app(url):
    """The queue on the coordinator, beside distributed orders and effects."""
    app = App(url)
    with app.engine.begin() as connection:
        Base.metadata.create_all(connection)
        distribute_application(connection)
    yield app
    app.engine.dispose()


class DistributedTenants(Tenants):
    def create(self, schema):
        with self.engine_of(schema).begin() as connection:
            connection.exec_driver_sql("SET LOCAL citus.enable_schema_based_sharding = on")
            connection.execute(CreateSchema(schema))
            Base.metadata.create_all(connection, checkfirst=False)


@pytest.fixture
def tenants(cluster, url):
    """Two tenants, each on a node of its own."""
    tenants = DistributedTenants(url, "acme", "globex")
    assert cluster.node_of("acme") is not cluster.node_of("globex")
    yield tenants
    for server in cluster.servers:
        server.start()
    tenants.engine.dispose()
    cluster.query("SELECT recover_prepared_transactions()")
    cluster.query(f"DROP SCHEMA {', '.join(tenants.names)} CASCADE")
