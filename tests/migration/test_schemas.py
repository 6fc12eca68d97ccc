"""The manual's `env.py` for a schema per tenant."""

from pathlib import Path
from textwrap import indent

from sqlalchemy import create_engine

from sqla_queue import Context, JobQueue, QueueSession
from tests.migration.project import JOB
from tests.support.manual import BLOCK

PAGE = Path(__file__).parents[2] / "docs" / "schemas.md"


def test_one_revision_installs_and_changes_every_tenant(project):
    [recipe] = [code for _, code in BLOCK.findall(PAGE.read_text()) if "search_path" in code]
    env = (project.folder / "migrations/env.py").read_text()
    usual = env[env.index("    with connectable.connect()") : env.index("\nif context.is_offline")]
    project.edit_env(usual, indent(recipe, "    "))
    project.sql('CREATE SCHEMA acme; CREATE SCHEMA "Bolt 2"')

    def alembic(schemas, *arguments):
        project.alembic("-x", f"schemas={schemas}", *arguments)

    for models in (JOB, JOB + "    region: Mapped[str | None]\n"):
        project.write_models(models)
        alembic("acme", "revision", "--autogenerate")
        alembic("acme,Bolt 2", "upgrade", "head")

    engine = create_engine(project.url)
    jobs = JobQueue(project.models.Job, engine, schemas=["acme", "Bolt 2"])

    @jobs.task
    def where(ctx: Context):
        return ctx.schema

    with jobs.worker():
        for name in ("acme", "Bolt 2"):
            tenant = engine.execution_options(schema_translate_map={None: name})
            with QueueSession(tenant) as session:
                job = session.enqueue(where)
                session.commit()
                assert jobs.wait(session, job) == name
    for name in ("acme", "Bolt 2"):  # the worker's partitions are no change
        alembic(name, "check")
    assert project.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
    engine.dispose()
