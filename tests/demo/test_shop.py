"""The revisions in alembic/ and the models in examples/shop."""

import os
import subprocess
import sys

from sqlalchemy import NullPool, create_engine

from sqla_queue.demo.shop import PROJECT
from tests.migration.project import schema_of


def test_the_revisions_equal_the_models_and_downgrade_to_nothing(url):
    environment = os.environ | {"DATABASE_URL": url.render_as_string(hide_password=False)}
    engine = create_engine(url, poolclass=NullPool)

    def python(*arguments, folder=PROJECT):
        subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True)

    python("-m", "alembic", "upgrade", "head")
    python("-m", "alembic", "check")
    migrated = schema_of(engine)

    python("-m", "alembic", "downgrade", "base")
    assert schema_of(engine) == []

    create_all = "import shop; shop.Job.metadata.create_all(shop.engine)"
    python("-c", create_all, folder=PROJECT / "examples")
    assert schema_of(engine) == migrated
