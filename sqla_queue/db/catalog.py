"""Tables as the server knows them, and DDL on names that only the server knows."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, Table, select, text

from sqla_queue.db.expressions import TableOid
from sqla_queue.db.settings import configure
from sqla_queue.errors import SchemaError

LOCK_TIMEOUT = 0.1
_LOOK_EVERY = 0.005

_HOLDERS = text("""
SELECT virtualtransaction FROM pg_locks
WHERE relation IN (SELECT to_regclass(name) FROM unnest(CAST(:tables AS text[])) AS name)
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND granted AND mode <> 'SIReadLock' AND pid IS DISTINCT FROM pg_backend_pid()""")

_RELATION = text("""
SELECT c.oid::bigint, nspname, relname, pg_get_userbyid(relowner), spcname,
       pg_has_role(relowner, 'USAGE'), has_schema_privilege(relnamespace, 'CREATE')
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
LEFT JOIN pg_tablespace t ON t.oid = reltablespace
WHERE c.oid = :table""")

_MAY_HIDE_ROWS = text("""
SELECT row_security_active(CAST(:table AS oid)) AND (
    bool_or(polpermissive AND shows_all) AND bool_and(polpermissive OR shows_all)) IS NOT TRUE
FROM pg_policy, LATERAL (SELECT pg_get_expr(polqual, polrelid) = 'true') AS _policy (shows_all)
WHERE polrelid = CAST(:table AS oid) AND polcmd IN ('r', '*') AND EXISTS (
    SELECT FROM unnest(polroles) AS role WHERE role = 0 OR pg_has_role(role, 'USAGE'))""")


@dataclass(frozen=True)
class Relation:
    oid: int
    schema: str
    name: str
    owner: str
    tablespace: str | None
    is_ours: bool
    """Whether the current role has its owner's rights."""
    may_create_beside: bool

    @property
    def sql(self) -> str:
        return quoted(self.schema, self.name)


def locate(connection: Connection, table: Table) -> Relation:
    oid = connection.scalar(select(TableOid(table)))
    if oid is None:
        raise SchemaError(
            f"Table {table.fullname} does not exist. "
            "Run the application's migrations, or create_all(), on this database"
        )
    return Relation(*connection.execute(_RELATION, {"table": oid}).one())


def may_hide_rows(connection: Connection, table: Table) -> bool:
    """Whether row-level security applies to this role, and its policies are not simply `true`."""
    return bool(connection.scalar(_MAY_HIDE_ROWS, {"table": locate(connection, table).oid}))


def quoted(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def run(connection: Connection, statement: str) -> int:
    """Run SQL in which `%` and `:` mean nothing, and return its row count."""
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True}).rowcount


def limit_waits(connection: Connection, seconds: float) -> None:
    """For this transaction, give each statement `seconds`, and little of that to get a lock.

    While we wait for a table's lock, every later query on that table waits behind us.
    """
    limits = {"lock_timeout": LOCK_TIMEOUT, "statement_timeout": seconds}
    settings = {name: str(min(max(round(s * 1000), 1), 2**31 - 1)) for name, s in limits.items()}
    configure(connection, settings, local=True)


def lock_tables(connection: Connection, *tables: str) -> None:
    """Lock tables exclusively, without their partitions, or raise the error of a lock timeout.

    To wait for a lock behind a long transaction would hold up everybody else in vain. So this first
    watches the present holders leave, and joins no queue if one of them stays.
    """
    holders = set(connection.scalars(_HOLDERS, {"tables": list(tables)}))
    give_up_at = time.monotonic() + LOCK_TIMEOUT
    while holders and time.monotonic() < give_up_at:
        run(connection, f"SELECT pg_sleep({_LOOK_EVERY})")
        holders &= set(connection.scalars(_HOLDERS, {"tables": list(tables)}))
    named = ", ".join(f"ONLY {table}" for table in tables)
    run(connection, f"LOCK TABLE {named}{' NOWAIT' if holders else ''}")
