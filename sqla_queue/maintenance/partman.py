"""pg_partman 4 or 5 as the manager of history's partitions."""

import math
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, TextClause, text

from sqla_queue.db.catalog import quoted, run
from sqla_queue.errors import SchemaError
from sqla_queue.jobs import history_period
from sqla_queue.maintenance import partitions
from sqla_queue.maintenance.partitions import OUR_NAME, History, Partition
from sqla_queue.maintenance.retention import moment
from sqla_queue.schema.companions import suffixed

_EXTENSION = text("""
SELECT nspname, split_part(extversion, '.', 1)::int,
       has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace
JOIN pg_class c ON relnamespace = n.oid AND relname = 'part_config'
WHERE extname = 'pg_partman'""")
# pg_partman starts its days at midnight in the session's time zone.
_DAILY_NAME = text("""
SELECT to_char(lower, :pattern)
FROM CAST(:lower AS timestamptz) AS lower
WHERE lower = date_trunc('day', lower) AND lower + interval '1 day' = :upper""")


@dataclass(frozen=True)
class Partman:
    schema: str
    major: int
    is_readable: bool

    def statement(self, sql: str) -> TextClause:
        return text(sql.format(partman=quoted(self.schema).replace(":", r"\:")))


def find(connection: Connection) -> Partman | None:
    row = connection.execute(_EXTENSION).first()
    return Partman(*row) if row else None


def manages(connection: Connection, history: History) -> bool:
    partman = find(connection)
    # This role cannot read pg_partman's settings, so go by how the partitions are named.
    if partman and not partman.is_readable:
        return any(not OUR_NAME.search(each.name) for each in history.partitions)
    return bool(partman) and is_listed(connection, history)


def is_listed(connection: Connection, history: History) -> bool:
    """Can this role see history in pg_partman's settings?"""
    partman = find(connection)
    if partman is None or not partman.is_readable:
        return False
    listed = partman.statement("SELECT 1 FROM {partman}.part_config WHERE parent_table = :parent")
    return bool(connection.scalar(listed, {"parent": _parent(history)}))


def hand_over(connection: Connection, history: History) -> None:
    """Register history with pg_partman, unless that is done. Its period is never shortened."""
    partman = _require(connection)
    if not manages(connection, history):
        _register(connection, partman, history)
    elif _period(connection, partman, history) > history.retention.period:
        return
    set_period(connection, history)


def take_back(connection: Connection, history: History) -> None:
    """Have pg_partman forget history. What it would have kept longer than we do stays as long."""
    partman, parent = _require(connection), {"parent": _parent(history)}
    period = _period(connection, partman, history)
    forget = partman.statement("""
        DELETE FROM {partman}.part_config WHERE parent_table = :parent
        RETURNING retention_keep_table OR retention_schema IS NOT NULL""")
    if connection.scalar(forget, parent):  # it was told to archive expired partitions
        period = math.inf
    if period > history.retention.period:
        connection.execute(history_period.recording(history.columns, period))


def drops_chosen_history(connection: Connection, history: History) -> bool:
    """Is pg_partman's period shorter than one that a service has recorded?"""
    partman = find(connection)
    if partman is None or not partman.is_readable:
        return False
    chosen = history_period.recorded(connection, history.columns) or 0
    return _period(connection, partman, history) < chosen


def set_period(connection: Connection, history: History) -> None:
    period = history.retention.period
    configure = _require(connection).statement("""
        UPDATE {partman}.part_config
        SET retention = :period, retention_keep_table = false, infinite_time_partitions = true
        WHERE parent_table = :parent""")
    kept_for = None
    if not math.isinf(period):
        minutes, seconds = divmod(math.ceil(period), 60)  # PostgreSQL 14 parses only 2**31 of each
        kept_for = f"{minutes} minutes {seconds} seconds"
    connection.execute(configure, {"period": kept_for, "parent": _parent(history)})


def _period(connection: Connection, partman: Partman, history: History) -> float:
    period = partman.statement("""
        SELECT date_part('epoch', CAST(retention AS interval))
        FROM {partman}.part_config WHERE parent_table = :parent""")
    seconds: float | None = connection.scalar(period, {"parent": _parent(history)})
    return math.inf if seconds is None else seconds


def _require(connection: Connection) -> Partman:
    partman = find(connection)
    if partman is None:
        raise SchemaError(
            "pg_partman is not installed in this database. "
            "Run CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman"
        )
    return partman


def _register(connection: Connection, partman: Partman, history: History) -> None:
    parent = history.table
    run(connection, f"LOCK TABLE {parent.sql}")
    # pg_partman adopts only partitions with the names that it would give, and makes its own
    # default. The others are detached, and their rows are moved back in afterwards.
    misfits = [
        each for each in history.partitions if not _rename(connection, partman, history, each)
    ]
    if history.default:
        misfits.append(history.default)
    set_aside = []
    for number, misfit in enumerate(misfits):
        name = suffixed(parent.name, f"aside_{number}")
        run(connection, f"ALTER TABLE {parent.sql} DETACH PARTITION {misfit.sql}")
        run(connection, f"ALTER TABLE {misfit.sql} RENAME TO {quoted(name)}")
        set_aside.append(quoted(misfit.schema, name))
    create_parent = partman.statement("""
        SELECT {partman}.create_parent(
            p_parent_table => :parent, p_control => 'finished_at', p_type => :type,
            p_interval => :interval,
            p_start_partition => CAST(CAST(:start AS timestamptz) AS text))""")
    kind, interval = ("native", "daily") if partman.major < 5 else ("range", "1 day")
    start = _earliest(connection, history, set_aside)
    arguments = {"parent": _parent(history), "type": kind, "interval": interval, "start": start}
    connection.execute(create_parent, arguments)
    for table in set_aside:
        partitions.move_rows(connection, parent, table, parent.sql)
        run(connection, f"DROP TABLE {table}")


def _rename(connection: Connection, partman: Partman, history: History, each: Partition) -> bool:
    if math.isinf(each.span.upper):
        return False
    pattern = "YYYY_MM_DD" if partman.major < 5 else "YYYYMMDD"
    lower, upper = map(moment, each.span)
    day = connection.scalar(_DAILY_NAME, {"pattern": pattern, "lower": lower, "upper": upper})
    if day is None:
        return False
    naming = partman.statement("SELECT {partman}.check_name_length(:name, :day, true)")
    name = connection.execute(naming, {"name": history.table.name, "day": day}).scalar_one()
    if name != each.name:
        run(connection, f"ALTER TABLE {each.sql} RENAME TO {quoted(name)}")
    return True


def _earliest(connection: Connection, history: History, tables: list[str]) -> datetime:
    found = [moment(history.now)]
    for table in tables:
        oldest = text("SELECT min(finished_at) FROM " + table.replace(":", r"\:"))
        found.append(connection.scalar(oldest) or found[0])
    return min(found)


def _parent(history: History) -> str:
    return f"{history.table.schema}.{history.table.name}"
