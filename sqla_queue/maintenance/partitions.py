"""History's partitions: reading, making and dropping them, each in the caller's transaction.

A job that finishes when there is no partition for that time lands in the default partition. Its
row has to be moved out before the missing partition can be attached.
"""

import math
import re
from dataclasses import dataclass

from sqlalchemy import Connection, select, text

from sqla_queue.db.catalog import Relation, locate, lock_tables, quoted, run
from sqla_queue.db.citus_shards import read_on_node, shard_of
from sqla_queue.db.expressions import NOW, epoch
from sqla_queue.jobs import history_period
from sqla_queue.maintenance import publications
from sqla_queue.maintenance.publications import Publications
from sqla_queue.maintenance.retention import DAY, Retention, Span, gaps, moment
from sqla_queue.schema.columns import JobColumns
from sqla_queue.schema.companions import suffixed

OUR_NAME = re.compile(r"_\d{8}_\d{6}$")
# A statement that began this long ago may still write a finish time.
_IN_FLIGHT = 60

_PARTITIONS = text(r"""
SELECT nspname, relname, bound = 'DEFAULT', pg_total_relation_size(c.oid),
       date_part('epoch', substring(bound FROM 'FROM \(''([^'']*)''')::timestamptz),
       date_part('epoch', substring(bound FROM ' TO \(''([^'']*)''')::timestamptz)
FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace n ON n.oid = relnamespace,
     pg_get_expr(relpartbound, 0) AS bound
WHERE inhparent = :table ORDER BY 5""")


@dataclass(frozen=True)
class Partition:
    schema: str
    name: str
    span: Span
    bytes: int

    @property
    def sql(self) -> str:
        return quoted(self.schema, self.name)


@dataclass(frozen=True)
class History:
    """The history table as it stands."""

    columns: JobColumns
    table: Relation
    retention: Retention
    now: float
    partitions: list[Partition]
    default: Partition | None
    publications: Publications

    @property
    def expired(self) -> list[Partition]:
        cutoff = self.retention.expired_before(self.now)
        return [each for each in self.partitions if each.span.upper <= cutoff]

    @property
    def missing(self) -> list[Span]:
        """The spans from now on that should have a partition and do not, soonest first."""
        slots = self.retention.upcoming(self.now)
        return [gap for slot in slots for gap in self.gaps_in(slot) if gap.upper > self.now]

    def gaps_in(self, slot: Span) -> list[Span]:
        return list(gaps(slot, (each.span for each in self.partitions)))


def read(connection: Connection, c: JobColumns) -> History:
    table = locate(connection, c.history)
    partitions, default = [], None
    rows = connection.execute(_PARTITIONS, {"table": table.oid}).all()
    on_node = _sizes_on_node(connection, table)
    for schema, name, is_default, shell_or_whole, lower, upper in rows:
        size = on_node.get((lower, upper), shell_or_whole)
        span = Span(lower or 0, upper or float("inf"))  # MINVALUE and MAXVALUE
        if is_default:
            default = Partition(schema, name, span, size or 0)
        else:
            partitions.append(Partition(schema, name, span, size or 0))
    now = connection.execute(select(epoch(NOW))).scalar_one()
    retention = Retention(_period(connection, c, partitions))
    published = publications.of(connection, table)
    return History(c, table, retention, now, partitions, default, published)


def _sizes_on_node(connection: Connection, table: Relation) -> dict[tuple[float, float], int]:
    """On Citus, the sizes of the partitions' shards, by their bounds."""
    shard = shard_of(connection, table.oid)
    rows = read_on_node(connection, _PARTITIONS, shard) if shard else []
    return {(lower, upper): size for *_, size, lower, upper in rows}


def _period(connection: Connection, c: JobColumns, partitions: list[Partition]) -> float:
    """The longest period that this model or any other service's asks for."""
    recorded = history_period.recorded(connection, c)
    least = max(history_period.declared(c), history_period.noted_default(connection, c))
    if recorded is not None:
        return max(recorded, least)
    # A service on an older version records nothing. But partitions wider than the default's show
    # that it chose a longer period, so a model that chose none keeps everything.
    is_wide = (p.span.upper - p.span.lower > DAY for p in partitions if OUR_NAME.search(p.name))
    if history_period.chosen(c) is None and any(is_wide):
        return math.inf
    return least


def spans_in_default(connection: Connection, history: History, most: int) -> list[Span]:
    """The partitions that would empty the default one, or none if it has over `most` rows."""
    if history.default is None:
        return []
    width, cutoff = history.retention.width, history.retention.expired_before(history.now)
    found = connection.exec_driver_sql(
        f"SELECT min(at), max(at), count(*) FROM (SELECT date_part('epoch', finished_at) AS at "
        f"FROM {history.default.sql} LIMIT {most + 1}) AS unmoved GROUP BY floor(at / {width})",
        execution_options={"no_parameters": True},
    ).all()
    if sum(count for _, _, count in found) > most:
        return []
    return [
        gap
        for first, last, _ in found
        for gap in history.gaps_in(history.retention.slot(first))
        if gap.lower <= last and gap.upper > max(first, cutoff)
    ]


def create(connection: Connection, history: History, span: Span, *, most_moved: int) -> str | None:
    """Make the partition for `span`, move its rows out of the default one, and return its name.

    Moving rows blocks writers. If there are over `most_moved`, they stay where they are, and the
    new partition covers only the part of `span` that is still to come. Published rows always stay.
    """
    parent, default = history.table, history.default
    is_published = bool(history.publications.names)
    most_moved = 0 if is_published else most_moved
    is_in_use = span.lower - _IN_FLIGHT < history.now < span.upper + _IN_FLIGHT
    # An insert already routed to the default partition would fail once the new one is attached, so
    # the lock waits for such inserts.
    if locked := [each.sql for each in (parent if is_in_use else None, default) if each]:
        lock_tables(connection, *locked)
    if default:
        if span.lower <= history.now and run(connection, _any_row(default, span, most_moved)):
            span = Span(connection.execute(select(epoch(NOW))).scalar_one(), span.upper)
            if span.lower >= span.upper:
                return None
        if is_published and run(connection, _any_row(default, span)):
            return None
    name = suffixed(parent.name, f"{moment(span.lower):%Y%m%d_%H%M%S}")
    table = quoted(parent.schema, name)
    place = f" TABLESPACE {quoted(parent.tablespace)}" if parent.tablespace else ""
    like = f"LIKE {parent.sql} INCLUDING ALL EXCLUDING INDEXES"
    run(connection, f"CREATE TABLE {table} ({like}){place}")
    run(connection, f"ALTER TABLE {table} OWNER TO {quoted(parent.owner)}")
    if default and not is_published:
        move_rows(connection, parent, default.sql, table, span)
    # Unlike CREATE TABLE ... PARTITION OF, this lets writers to other partitions carry on.
    bounds = f"FROM ({_literal(span.lower)}) TO ({_literal(span.upper)})"
    run(connection, f"ALTER TABLE {parent.sql} ATTACH PARTITION {table} FOR VALUES {bounds}")
    return name


def drop(connection: Connection, history: History, partition: Partition) -> None:
    needed = (history.table, history.default, partition)
    lock_tables(connection, *(each.sql for each in needed if each))
    run(connection, f"DROP TABLE {partition.sql}")


def move_rows(
    connection: Connection, parent: Relation, source: str, target: str, span: Span | None = None
) -> None:
    named = text("""
        SELECT attname FROM pg_attribute
        WHERE attrelid = :table AND attnum > 0 AND NOT attisdropped AND attgenerated = ''""")
    columns = ", ".join(map(quoted, connection.scalars(named, {"table": parent.oid})))
    where = _within(span) if span else "true"
    moved = f"WITH moved AS (DELETE FROM {source} WHERE {where} RETURNING {columns})"
    run(connection, f"{moved} INSERT INTO {target} ({columns}) SELECT * FROM moved")


def _any_row(partition: Partition, span: Span, beyond: int = 0) -> str:
    return f"SELECT FROM {partition.sql} WHERE {_within(span)} OFFSET {beyond} LIMIT 1"


def _within(span: Span) -> str:
    return f"finished_at >= {_literal(span.lower)} AND finished_at < {_literal(span.upper)}"


def _literal(seconds: float) -> str:
    return f"'{moment(seconds).isoformat()}'"
