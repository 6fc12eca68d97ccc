"""Roles with fewer rights than the tests' own."""

import secrets
from contextlib import contextmanager

from tests.support.app import App


@contextmanager
def as_plain_role(app):
    """The application again, as a role that may read and write rows and do nothing else."""
    # The servers of a Citus cluster log in to each other with the tests' own password.
    name, password = f"plain_{secrets.token_hex(4)}", app.url.password or secrets.token_hex(8)
    app.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{password}'")
    [schema] = app.sql("SELECT current_schema()")
    app.sql(f"REVOKE CREATE ON SCHEMA {schema} FROM PUBLIC")
    app.sql(f"GRANT USAGE ON SCHEMA {schema} TO {name}")
    app.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {name}")
    plain = App(app.url.set(username=name, password=password))
    try:
        yield plain
    finally:
        plain.engine.dispose()
        app.sql(f"DROP OWNED BY {name}")
        app.sql(f"DROP ROLE {name}")
