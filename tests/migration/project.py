"""An application folder made by `alembic init`, and a description of a database's schema."""

import io
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from importlib import import_module, invalidate_caches
from pathlib import Path
from unittest.mock import patch

from alembic import command
from alembic.config import CommandLine, Config
from sqlalchemy import NullPool, create_engine

from sqla_queue.testing.postgres import scratch_database

PREAMBLE = """
import enum
from sqlalchemy import *
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqla_queue import JobMixin, QueueMixin

class Base(DeclarativeBase):
    metadata = MetaData({metadata})
"""
JOB = """
class Job(JobMixin, Base):
    __tablename__ = "jobs"
"""
PLAIN_EMAIL = """
class Email(Base):
    __tablename__ = "emails"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str | None]
"""
EMAIL = PLAIN_EMAIL.replace("(Base)", "(QueueMixin, Base)")

SCHEMA = """
WITH relations AS (
    SELECT c.*, c.oid::regclass::text AS name FROM pg_class c
    WHERE relnamespace::regnamespace::text !~ '^(pg_|information_schema)'
      AND relname !~ '^alembic_version'
)
SELECT concat_ws(' ', name, relkind, pg_get_partkeydef(oid), pg_get_expr(relpartbound, oid),
                 (SELECT array_agg(o ORDER BY o) FROM unnest(reloptions) o),
                 (SELECT reloptions FROM pg_class WHERE oid = relations.reltoastrelid))
FROM relations
UNION ALL
SELECT concat_ws(' ', name, attname, format_type(atttypid, atttypmod), attnotnull, attidentity,
                 attstorage, attcompression, nullif(attstattarget, -1),
                 -- Recent servers stamp each column with a pg_attver that is never the same.
                 (SELECT array_agg(o) FROM unnest(attoptions) o WHERE o !~ '^pg_attver='),
                 pg_get_expr(adbin, adrelid))
FROM relations JOIN pg_attribute ON attrelid = relations.oid
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attnum > 0 AND NOT attisdropped AND relkind IN ('r', 'p')
UNION ALL
SELECT concat_ws(' ', pg_get_indexdef(oid), indisvalid)
FROM relations JOIN pg_index ON indexrelid = oid
UNION ALL
SELECT concat_ws(' ', name, conname, pg_get_constraintdef(pg_constraint.oid))
FROM relations JOIN pg_constraint ON conrelid = relations.oid WHERE contype <> 'n'
UNION ALL
SELECT concat_ws(' ', enumtypid::regtype, enumsortorder, enumlabel) FROM pg_enum
"""


def schema_of(engine):
    with engine.connect() as connection:
        return sorted(connection.exec_driver_sql(SCHEMA).scalars())


class Project:
    def __init__(self, folder, url, server_url, *, template="generic", driver="psycopg"):
        self.folder, self.url, self._server_url = folder, url, server_url
        self.engine = create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")
        self._revisions = 0
        ini = folder / "alembic.ini"
        with redirect_stdout(io.StringIO()):
            command.init(Config(ini), str(folder / "migrations"), template)
        address = url.set(drivername=f"postgresql+{driver}").render_as_string(hide_password=False)
        _replace(ini, "driver://user:pass@localhost/dbname", address.replace("%", "%%"))
        self.edit_env(
            "\ntarget_metadata = None", "\nimport models\ntarget_metadata = models.Base.metadata"
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        sys.modules.pop("models", None)

    def edit_env(self, old, new):
        _replace(self.folder / "migrations/env.py", old, new)

    def configure(self, options):
        """Pass more options to `context.configure()`."""
        self.edit_env("connection=connection,", f"connection=connection, {options},")

    def write_models(self, *parts, metadata=""):
        source = PREAMBLE.format(metadata=metadata) + "".join(map(textwrap.dedent, parts))
        (self.folder / "models.py").write_text(source)
        sys.modules.pop("models", None)
        invalidate_caches()

    @property
    def models(self):
        with patch.object(sys, "dont_write_bytecode", True):
            return import_module("models")

    def alembic(self, *arguments):
        """Run a command line in this process, which is several times faster than `run()`."""
        line = CommandLine()
        options = line.parser.parse_args(["--raiseerr", *arguments])
        config = Config(self.folder / "alembic.ini", cmd_opts=options, stdout=io.StringIO())
        self.models  # noqa: B018
        # env.py would otherwise switch off every logger of the test run.
        with patch("logging.config.fileConfig"), redirect_stdout(io.StringIO()) as output:
            line.run_cmd(config, options)
        return output.getvalue()

    def start(self, *arguments):
        """Start the real `alembic` command."""
        return subprocess.Popen(
            [sys.executable, "-B", "-m", "alembic", *arguments],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments):
        process = self.start(*arguments)
        output, log = process.communicate()
        assert process.returncode == 0, output + log
        return output, log

    def autogenerate(self, run=None):
        """Write the next revision, and return its text."""
        self._revisions += 1
        name = f"r{self._revisions}"
        (run or self.alembic)("revision", "--autogenerate", "--rev-id", name)
        [revision] = self.folder.glob(f"migrations/versions/{name}_*.py")
        return revision.read_text()

    def migrate(self, *parts, metadata=""):
        """Change the models, and check that the revision leads there, back and there again."""
        self.write_models(*parts, metadata=metadata)
        before = self.schema()
        revision = self.autogenerate()
        assert "sqla_queue" not in revision
        self.alembic("upgrade", "head")
        after = self.schema()
        assert after == self.created_schema(), revision
        self.alembic("check")
        self.alembic("downgrade", "-1")
        assert self.schema() == before, revision
        self.alembic("upgrade", "head")
        assert self.schema() == after
        return revision

    def install(self, *parts, metadata=""):
        """Change the models and migrate, as the start of a test."""
        self.write_models(*parts, metadata=metadata)
        self.autogenerate()
        self.alembic("upgrade", "head")

    def sql(self, statement):
        with self.engine.connect() as connection:
            result = connection.exec_driver_sql(statement.replace("%", "%%"))
            return result.all() if result.returns_rows else None

    def schema(self):
        return schema_of(self.engine)

    def created_schema(self):
        """What `create_all()` makes of the models."""
        metadata = self.models.Base.metadata
        with scratch_database(self._server_url) as url:
            engine = create_engine(url, poolclass=NullPool)
            with engine.begin() as connection:
                for schema in {table.schema for table in metadata.tables.values()} - {None}:
                    connection.exec_driver_sql(f'CREATE SCHEMA IF NOT EXISTS "{schema}"')
                metadata.create_all(connection)
            return schema_of(engine)


def _replace(path: Path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
