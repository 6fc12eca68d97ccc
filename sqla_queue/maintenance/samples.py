"""Earlier readings, kept in the registry so that one look at a queue can tell a trend."""

from dataclasses import asdict, dataclass

import msgspec
from sqlalchemy import Connection, select, text

from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW, epoch, from_now
from sqla_queue.maintenance import server_stats
from sqla_queue.schema.columns import QueueColumns

KEPT_FOR = 3600
_PREFIX = "minute "
_NEXT_TRANSACTION = text("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint")


@dataclass(frozen=True)
class Sample:
    at: float
    dead: int
    died: int
    wal_position: int | None
    next_transaction: int


def take(connection: Connection, c: QueueColumns) -> Sample:
    tuples = server_stats.tuples(connection, c)
    return Sample(
        at=connection.execute(select(epoch(NOW))).scalar_one(),
        dead=tuples.dead,
        died=tuples.died,
        wal_position=server_stats.wal_position(connection),
        next_transaction=connection.execute(_NEXT_TRANSACTION).scalar_one(),
    )


def record(connection: Connection, c: QueueColumns, sample: Sample) -> None:
    """Keep one sample a minute, however many workers take them."""
    entry = {"name": f"{_PREFIX}{sample.at // 60:.0f}", "data": asdict(sample)}
    connection.execute(registry.put(c, registry.Kind.SAMPLE), entry)
    is_old = c.registry.c.updated_at < from_now(-KEPT_FOR)
    connection.execute(registry.remove(c, registry.Kind.SAMPLE, is_old))


def recorded(connection: Connection, c: QueueColumns) -> list[Sample]:
    """Return the stored samples, oldest first."""
    entries = connection.execute(registry.entries(c, registry.Kind.SAMPLE))
    found = (msgspec.convert(e.data, Sample) for e in entries if e.name.startswith(_PREFIX))
    return sorted(found, key=lambda sample: sample.at)


def take_turn(connection: Connection, c: QueueColumns, name: str) -> bool:
    """Record an attempt at `name`, or return false if there was one in the last hour.

    The caller must hold the maintenance lock.
    """
    is_recent = (c.registry.c.name == name, c.registry.c.updated_at >= from_now(-KEPT_FOR))
    if connection.execute(registry.entries(c, registry.Kind.SAMPLE).where(*is_recent)).first():
        return False
    connection.execute(registry.put(c, registry.Kind.SAMPLE), {"name": name, "data": None})
    return True
