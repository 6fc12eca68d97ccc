"""Refusing to work on tables that are not what the models describe."""

from sqlalchemy import Connection, Text, cast, column, func, select, table
from sqlalchemy.dialects.postgresql import REGCLASS

from sqla_queue.db.citus import refuse_layout
from sqla_queue.db.expressions import AnySelect, TableOid, constant
from sqla_queue.errors import SchemaError
from sqla_queue.schema.checks import checks_for
from sqla_queue.schema.columns import JobColumns, QueueColumns
from sqla_queue.schema.install import JOBS_LEAVE, require_postgresql

_ATTRIBUTE = table("pg_attribute", column("attrelid"), column("attname"), schema="pg_catalog")
_CONSTRAINT = table("pg_constraint", column("conrelid"), column("conname"), schema="pg_catalog")
_MIGRATE = (
    "Run `alembic revision --autogenerate` and `alembic upgrade head`, "
    "or `Base.metadata.create_all(engine)` in a new database"
)


_TRIGGER = table(
    "pg_trigger", column("tgrelid"), column("tgconstrrelid"), column("tgtype"), schema="pg_catalog"
)
_FIRES_ON_DELETE = 8


def verify_schema(connection: Connection, c: QueueColumns) -> None:
    require_postgresql(connection.dialect)
    _require_utf8(connection)
    problems = []
    for expected in c.tables:
        columns = select(_ATTRIBUTE.c.attname).where(_ATTRIBUTE.c.attrelid == TableOid(expected))
        found = set(connection.scalars(columns))
        missing = [each.name for each in expected.columns if each.name not in found]
        if not found:
            problems.append(f"table {expected.fullname} does not exist")
            if expected is c.table:  # then its companions need no mention
                break
        elif missing:
            problems.append(f"table {expected.fullname} lacks {', '.join(missing)}")
    if not problems and (missing := _missing_checks(connection, c)):
        problems.append(f"table {c.table.fullname} lacks the constraints {', '.join(missing)}")
    if problems:
        raise SchemaError(f"The database is behind the models: {'; '.join(problems)}. {_MIGRATE}")
    refuse_foreign_keys(connection, c)
    refuse_layout(connection, c)


def _missing_checks(connection: Connection, c: QueueColumns) -> list[str]:
    names = select(_CONSTRAINT.c.conname).where(_CONSTRAINT.c.conrelid == TableOid(c.table))
    return sorted(checks_for(c.role).keys() - set(connection.scalars(names)))


def _require_utf8(connection: Connection) -> None:
    """Any job's error or result may hold any character, and its outcome has to be stored."""
    settings = (func.current_setting(name) for name in ("server_encoding", "client_encoding"))
    server, client = connection.execute(select(*settings)).one()
    if server not in ("UTF8", "SQL_ASCII"):  # SQL_ASCII stores any bytes
        raise SchemaError(
            f"The database's encoding is {server}, which cannot hold every job's text. "
            "Keep the queue in a database that was created with ENCODING 'UTF8'"
        )
    if client != "UTF8":
        raise SchemaError(
            f"The connection's encoding is {client}, which cannot carry every job's text. "
            "Add client_encoding=utf8 to the database URL"
        )


def refuse_foreign_keys(connection: Connection, c: QueueColumns) -> None:
    if not (jobs := c.as_jobs):  # queued rows are never deleted, so keys may point to them
        return
    oids = referencing_tables(jobs).subquery()
    names = connection.scalars(select(cast(cast(oids.c.tgconstrrelid, REGCLASS), Text))).all()
    if names:
        raise SchemaError(
            f"{', '.join(sorted(set(names)))} has a foreign key to {c.table.fullname}, {JOBS_LEAVE}"
        )


def referencing_tables(c: JobColumns) -> AnySelect:
    """Tables with a foreign key to the live table, whose rows a delete might cascade to.

    Every delete checks this itself, because a migration can add a key at any moment.
    """
    return select(_TRIGGER.c.tgconstrrelid).where(
        _TRIGGER.c.tgrelid == TableOid(c.table),
        _TRIGGER.c.tgconstrrelid != constant(0),
        _TRIGGER.c.tgtype.op("&")(constant(_FIRES_ON_DELETE)) != constant(0),
    )
