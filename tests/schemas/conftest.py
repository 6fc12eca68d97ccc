import pytest

from tests.support.tenants import Tenants


@pytest.fixture
def tenants(url):
    tenants = Tenants(url, "acme", "bolt")
    yield tenants
    tenants.engine.dispose()
