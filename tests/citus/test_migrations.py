"""Alembic, in a distributed schema."""

import pytest

from tests.citus.layouts import empty_schema
from tests.migration.project import EMAIL, JOB, PLAIN_EMAIL, Project


@pytest.fixture
def project(cluster, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with (
        empty_schema(cluster.url, is_distributed=True),
        Project(tmp_path, cluster.url, cluster.url) as project,
    ):
        yield project


def test_a_queue_is_installed_upgraded_and_downgraded(project):
    project.install(JOB, PLAIN_EMAIL)
    project.sql("INSERT INTO emails (status) VALUES ('draft')")
    project.sql("INSERT INTO jobs (task) VALUES ('waits')")
    project.sql("DROP INDEX jobs_claim")
    project.install(JOB + "    tenant: Mapped[int | None]\n", EMAIL)
    project.alembic("check")

    assert project.sql("SELECT task, tenant FROM jobs") == [("waits", None)]
    assert project.sql("SELECT status, queue_status FROM emails") == [("draft", None)]
    for table in ("jobs", "emails"):
        has_index = "SELECT count(*) FROM pg_indexes WHERE indexname ~ ''claim'' AND "
        on_node = f"{has_index} to_regclass(''%s'') = to_regclass(schemaname || ''.'' || tablename)"
        assert project.sql(f"SELECT result FROM run_command_on_shards('{table}', '{on_node}')") == [
            ("1",)
        ]
    project.alembic("downgrade", "-1")
    assert project.sql("TABLE emails") == [(1, "draft")]
