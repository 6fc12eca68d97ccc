import pytest

from tests.support.app import App, AsyncApp, Base
from tests.support.databases import scratch_database, temporary_postgres

# These need the git history and Citus, so `make test-release` and `make test-citus` run them.
collect_ignore = ["release", "citus"]


@pytest.fixture(scope="session")
def server_url():
    """One server for the whole run. Tests that crash a server start their own."""
    with temporary_postgres(settings={"fsync": "off", "max_prepared_transactions": "5"}) as url:
        yield url


@pytest.fixture
def url(server_url):
    """An empty database."""
    with scratch_database(server_url) as url:
        yield url


@pytest.fixture
def app(url):
    app = App(url)
    Base.metadata.create_all(app.engine)
    yield app
    app.engine.dispose()


@pytest.fixture
async def async_app(app):
    """An async application on the tables of `app`."""
    async_app = AsyncApp(app.url)
    yield async_app
    await async_app.engine.dispose()
