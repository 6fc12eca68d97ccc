import pytest


@pytest.fixture
def install(app):
    """Create an extension, or skip where the server doesn't have it."""

    def install(name, schema="public"):
        if not app.sql("SELECT 1 FROM pg_available_extensions WHERE name = :name", name=name):
            pytest.skip(f"{name} is not installed on this server")
        app.sql(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        app.sql(f"CREATE EXTENSION {name} SCHEMA {schema}")

    return install
