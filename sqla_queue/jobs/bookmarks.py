"""Bookmarks: where in the index to start looking for the jobs of a busy serial key.

Behind an old snapshot the index keeps the entries of all the key's finished jobs. A bookmark says
that the key has no unfinished job below some id, so that a search can start there. A job may still
join the line lower down, by a late commit or a retry. Its signal then moves the bookmark back.

A bookmark is a row of the signals table with no transaction and a negative id. A worker that knows
nothing of bookmarks, and so would not move them back, takes them for its oldest signals and deletes
them. Deleting a bookmark is always safe.
"""

import secrets
from collections import Counter
from collections.abc import Mapping

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    Text,
    delete,
    insert,
    null,
    select,
    text,
)

from sqla_queue.db import readings
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, AnySelect, constant, from_now
from sqla_queue.db.keys import looks_up
from sqla_queue.db.locks import delete_unlocked
from sqla_queue.schema.columns import JobColumns, per_model

EVERY = 16
"""A worker moves a key's bookmark on each time that it has released this many of its jobs."""
OLD_AFTER = 1_000
"""A snapshot is old once this many transactions have begun since."""
_MOST_KEYS = 50_000
_KEPT_FOR = 3600

_HAS_OLD_SNAPSHOT = text("""
SELECT EXISTS (
    SELECT FROM (
        SELECT coalesce(backend_xmin, backend_xid) FROM pg_stat_activity
        UNION ALL SELECT xmin FROM pg_replication_slots
        UNION ALL SELECT transaction FROM pg_prepared_xacts
    ) AS held (oldest) WHERE age(oldest) > :age)""")


class Tally:
    """Counts the jobs that one worker has released, by key."""

    def __init__(self) -> None:
        self._released: Counter[str] = Counter()

    def is_due(self, key: str) -> bool:
        """Count one more, and return whether the key is due for a new bookmark."""
        if len(self._released) > _MOST_KEYS:
            self._released.clear()
        self._released[key] += 1
        return self._released[key] % EVERY == 0


def are_needed(connection: Connection) -> bool:
    """Without an old snapshot, a search from a bookmark costs more than it saves."""
    return readings.scalar(connection, _HAS_OLD_SNAPSHOT, {"age": OLD_AFTER}) is not False


def of_key(c: JobColumns, key: ColumnElement[str]) -> AnySelect:
    """Select the key's bookmark. Those that it replaced are lower, so the search begins on top."""
    row = c.signals.c
    found = select(row.id, row.job_id).where(row.bookmarked_at.is_not(None), row.serial_key == key)
    return found.order_by(row.job_id.desc()).limit(constant(1))


def replace(
    connection: Connection, c: JobColumns, old: list[int | None], new: Mapping[str, int]
) -> None:
    """Delete the `old` bookmarks, and mark these jobs. The caller holds the locks of their keys."""
    ids = [-1 - secrets.randbits(62) for _ in new]
    parameters = {"old_id": old, "new_id": ids, "new_key": list(new), "new_job": list(new.values())}
    connection.execute(_replace(c), parameters)


@per_model
def _replace(c: JobColumns) -> Executable:
    old = unnest("old", {"id": BigInteger()})
    new = unnest("new", {"id": BigInteger(), "key": Text(), "job": BigInteger()})
    rows = select(new.c.id, new.c.key, new.c.job, null(), NOW)
    return (
        insert(c.signals)
        .from_select(["id", "serial_key", "job_id", "transaction_id", "bookmarked_at"], rows)
        .add_cte(delete(c.signals).where(looks_up(c.signals.c.id, old.c.id)).cte("_replaced"))
    )


def forget_old(connection: Connection, c: JobColumns) -> None:
    is_old = c.signals.c.bookmarked_at < from_now(-_KEPT_FOR)
    connection.execute(delete_unlocked(c.signals, is_old))
