"""What `CREATE TABLE` leaves to do: storage settings, and history's first partition."""

from typing import Any

from sqlalchemy import Connection, Table, event
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import ExecutableDDLElement
from sqlalchemy.sql.compiler import DDLCompiler

from sqla_queue.schema.companions import ROLE, suffixed

# Every row of these tables is soon deleted or updated, so vacuum is triggered mostly by a fixed
# number of dead rows, rather than by their share of the table. A mass of future jobs would
# otherwise put vacuum off. The fillfactor stays at 100: a claim changes indexed columns, so spare
# room in a page would never make it a HOT update.
_CHURNING = {
    "autovacuum_vacuum_scale_factor": "0.01",
    "autovacuum_vacuum_threshold": "5000",
    "autovacuum_analyze_scale_factor": "0.05",
    "autovacuum_vacuum_cost_delay": "0",  # a throttled vacuum falls behind a busy queue
    # Truncating takes an exclusive lock, only for the table to grow again.
    "vacuum_truncate": "false",
}
_SETTINGS = dict.fromkeys(("jobs", "signals", "dependencies", "schedules", "messages"), _CHURNING)
HOLD_PAYLOADS = ("jobs", "history", "arguments")


def storage_settings(table: Table) -> dict[str, str]:
    """The storage parameters that `table` should carry. An application's table keeps its own."""
    # A model can also give settings in `info`, since SQLAlchemy 2.0 has no `postgresql_with`.
    settings = _SETTINGS.get(table.info.get(ROLE, ""), {}) | table.info.get("storage", {})
    own = table.dialect_kwargs.get("postgresql_with") or {}
    return {name: str(value).lower() for name, value in settings.items() if name not in own}


def default_partition_name(history: Table) -> str:
    return suffixed(history.name, "default")


class SetStorage(ExecutableDDLElement):
    def __init__(self, table: Table, settings: dict[str, str]) -> None:
        self.table = table
        self.settings = settings


class CompressPayloads(ExecutableDDLElement):
    """Use lz4, since the default method takes most of the time of inserting a large payload."""

    def __init__(self, table: Table) -> None:
        self.table = table


class CreateDefaultPartition(ExecutableDDLElement):
    """Takes the rows that no other partition does, so that finishing a job never fails."""

    def __init__(self, history: Table) -> None:
        self.history = history


@compiles(SetStorage)
def _set_storage(element: SetStorage, compiler: DDLCompiler, **_: Any) -> str:
    settings = ", ".join(f"{name} = {value}" for name, value in element.settings.items())
    return f"ALTER TABLE {compiler.preparer.format_table(element.table)} SET ({settings})"


@compiles(CompressPayloads)
def _compress_payloads(element: CompressPayloads, compiler: DDLCompiler, **_: Any) -> str:
    table = compiler.preparer.format_table(element.table)
    return (  # a server may have been built without lz4
        f"DO $lz4$ BEGIN ALTER TABLE {table} ALTER payload SET COMPRESSION lz4; "
        "EXCEPTION WHEN feature_not_supported THEN NULL; END $lz4$"
    )


@compiles(CreateDefaultPartition)
def _create_default(element: CreateDefaultPartition, compiler: DDLCompiler, **_: Any) -> str:
    history, format_table = element.history, compiler.preparer.format_table
    partition = format_table(history, name=default_partition_name(history))
    return f"CREATE TABLE {partition} PARTITION OF {format_table(history)} DEFAULT"


def finish_after_create(table: Table) -> None:
    event.listen(table, "after_create", _after_create)


def _after_create(table: Table, connection: Connection, **_: Any) -> None:
    if settings := storage_settings(table):
        connection.execute(SetStorage(table, settings))
    if table.info[ROLE] in HOLD_PAYLOADS:
        connection.execute(CompressPayloads(table))
    if table.info[ROLE] == "history":
        connection.execute(CreateDefaultPartition(table))
