"""Migrating a table that has rows and writers."""

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from tests.migration.project import EMAIL, JOB, PLAIN_EMAIL
from tests.support.waiting import wait_until

BUILDER = """
SELECT pid FROM pg_stat_progress_create_index
WHERE datname = current_database() AND phase = 'waiting for old snapshots'
"""
# Operations that would fail if they ran twice.
OWN_CHANGES = """\
    subject: Mapped[str | None] = mapped_column(unique=True)

class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
"""
CONVENTION = "naming_convention={'uq': 'uq_%(table_name)s_%(column_0_name)s'}"


@pytest.fixture
def old_snapshot(project):
    """An open transaction that holds no lock. An index build waits for it before it ends."""
    with project.engine.connect() as connection:
        connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


def held_upgrade(project, old_snapshot):
    """Start the upgrade, and return when it is in the middle of an index build."""
    old_snapshot.execute(text("SELECT 1"))
    upgrade = project.start("upgrade", "head")
    wait_until(lambda: project.sql(BUILDER), timeout=60)
    return upgrade


@pytest.mark.parametrize("rows", [1000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_adding_the_mixin_queues_none_rewrites_none_and_blocks_no_writer(
    project, old_snapshot, rows
):
    project.install(PLAIN_EMAIL)
    project.sql(f"INSERT INTO emails SELECT generate_series(1, {rows}), 'sent'")
    versions = """
        SELECT pg_relation_filenode('emails'), count(*), max(xmin::text), max(ctid)
        FROM emails WHERE id > 0
    """
    before = project.sql(versions)
    project.write_models(EMAIL)
    project.autogenerate()

    with held_upgrade(project, old_snapshot) as upgrade:
        try:
            project.sql("SET lock_timeout = '1s'; INSERT INTO emails (id) VALUES (0)")
        finally:
            old_snapshot.rollback()
    assert upgrade.returncode == 0
    assert project.sql(versions) == before
    assert project.sql("SELECT count(queue_status) FROM emails") == [(0,)]
    assert project.schema() == project.created_schema()


def test_an_interrupted_build_is_finished_by_the_same_command(project, old_snapshot):
    project.install(PLAIN_EMAIL)
    project.write_models(EMAIL + OWN_CHANGES, JOB, metadata=CONVENTION)
    project.autogenerate()
    with held_upgrade(project, old_snapshot) as upgrade:
        project.sql(f"SELECT pg_cancel_backend(pid) FROM ({BUILDER}) builder")
        upgrade.communicate()
    old_snapshot.rollback()
    assert upgrade.returncode != 0
    assert project.sql("SELECT count(*) FROM pg_index WHERE NOT indisvalid") == [(1,)]

    project.alembic("upgrade", "head")
    assert project.schema() == project.created_schema()


@pytest.mark.parametrize("regenerate", [False, True])
def test_the_old_index_stays_when_its_replacement_fails(project, regenerate):
    project.install(JOB)
    project.sql("""
        DROP INDEX jobs_unique;
        CREATE UNIQUE INDEX jobs_unique ON jobs (task, unique_key) WHERE status = 'dead';
        INSERT INTO jobs (task, unique_key) VALUES ('a', 'twin'), ('a', 'twin')
    """)
    project.autogenerate()
    with pytest.raises(DBAPIError, match="could not create unique index"):
        project.alembic("upgrade", "head")
    valid = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'jobs_unique'::regclass"
    assert project.sql(valid) == [(True,)]

    project.sql("DELETE FROM jobs")
    if regenerate:
        next(project.folder.glob("migrations/versions/r2_*.py")).unlink()
        project.autogenerate()
    project.alembic("upgrade", "head")
    assert project.schema() == project.created_schema()


def test_constraints_wait_for_a_long_transaction_without_holding_up_writers(project):
    project.install(JOB)
    project.sql("ALTER TABLE jobs DROP CONSTRAINT times_must_be_after_1969_and_before_9999")
    project.autogenerate()
    waiting = "SELECT pid FROM pg_locks WHERE relation = 'jobs'::regclass AND NOT granted"
    with project.engine.connect() as reader:
        reader.execution_options(isolation_level="READ COMMITTED").execute(text("TABLE jobs"))
        with project.start("upgrade", "head") as upgrade:
            try:
                wait_until(lambda: project.sql(waiting))
                # This comes after the first repair, and before the constraint.
                project.sql(
                    "SET lock_timeout = '20s'; "
                    "INSERT INTO jobs (task, run_at) VALUES ('a', 'infinity')"
                )
            finally:
                reader.rollback()
            upgrade.communicate()
    assert upgrade.returncode == 0
    assert project.sql("SELECT extract(year FROM run_at) FROM jobs") == [(9999,)]
    assert project.schema() == project.created_schema()


def test_an_invalid_index_is_built_again(project):
    project.install(JOB)
    [(definition,)] = project.sql("SELECT pg_get_indexdef('jobs_unique'::regclass)")
    project.sql("DROP INDEX jobs_unique")
    project.sql("INSERT INTO jobs (task, unique_key) VALUES ('a', 'twin'), ('a', 'twin')")
    with pytest.raises(DBAPIError, match="could not create unique index"):
        project.sql(definition.replace("INDEX", "INDEX CONCURRENTLY"))
    project.sql("DELETE FROM jobs")
    project.install(JOB)
    assert project.schema() == project.created_schema()


def test_a_partitioned_table_gets_ordinary_builds(project):
    partitioned = "    __table_args__ = {'postgresql_partition_by': 'RANGE (id)'}\n"
    project.install(PLAIN_EMAIL + partitioned)
    assert "concurrently" not in project.migrate(EMAIL + partitioned)


def test_an_env_that_holds_a_transaction_is_told_the_fix(project):
    project.install(PLAIN_EMAIL)
    opening = "with connectable.connect() as connection:"
    project.edit_env(opening, f"{opening}\n        connection.exec_driver_sql('SET jit = off')")
    project.write_models(EMAIL)
    _, log = project.run("revision", "--autogenerate")
    assert "call connection.commit() before context.configure()" in log

    project.edit_env("off')", "off')\n        connection.commit()")
    project.alembic("upgrade", "head")
    assert project.schema() == project.created_schema()
