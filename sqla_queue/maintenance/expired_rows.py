"""Deleting the expired rows of history that no dropped partition takes with it."""

from sqlalchemy import Connection, any_, delete, func, select, text

from sqla_queue.maintenance.partitions import History
from sqla_queue.maintenance.retention import DAY, moment

BATCH_SIZE = 5_000
PAGES_PER_BATCH = 2_000
_PAGE_SIZE = 8192

_IS_REFERENCED = text("""
SELECT EXISTS (
    SELECT FROM pg_constraint
    WHERE confrelid = :table
       OR confrelid IN (SELECT inhrelid FROM pg_inherits WHERE inhparent = :table)
)""")


class Expiry:
    """A pass through history that deletes its expired rows. Any worker's role may do this.

    No index orders rows by finish time, and the default partition may hold all of history. Each
    batch therefore reads a limited range of pages, and the next goes on from there.
    """

    def __init__(self) -> None:
        self.is_finished = True
        self._cutoff = 0.0
        self._page = 0

    def delete_batch(self, connection: Connection, history: History) -> int:
        cutoff = _cutoff(history)
        old = [p for p in [*history.partitions, history.default] if p and p.span.lower < cutoff]
        pages = max((each.bytes for each in old), default=0) // _PAGE_SIZE
        if self.is_finished:
            # Rows expire only when the cutoff moves, so a long pass is not repeated until then.
            if cutoff <= 0 or (cutoff == self._cutoff and pages > PAGES_PER_BATCH):
                return 0
            self._cutoff, self._page = cutoff, 0
        deleted = _delete(connection, history, cutoff, self._page)
        if deleted < BATCH_SIZE:
            self._page += PAGES_PER_BATCH
        self.is_finished = self._page > pages
        return deleted


def _cutoff(history: History) -> float:
    """An expired partition's rows are spared for a day, in case a role that can drop it comes."""
    cutoff = history.retention.slot(history.retention.expired_before(history.now)).lower
    awaiting_drop = [each.span.lower for each in history.expired if each.span.upper > cutoff - DAY]
    return min([cutoff, *awaiting_drop])


def _delete(connection: Connection, history: History, cutoff: float, page: int) -> int:
    table = history.columns.history
    is_expired = table.c.finished_at < moment(cutoff)
    in_pages = text(f"ctid >= '({page},0)' AND ctid < '({page + PAGES_PER_BATCH},0)'")
    batch = select(table.c.id).where(is_expired, in_pages).limit(BATCH_SIZE).correlate(None)
    in_batch = table.c.id == any_(func.array(batch.scalar_subquery()))
    return connection.execute(delete(table).where(is_expired, in_batch)).rowcount


def is_referenced(connection: Connection, history: History) -> bool:
    """Does a foreign key point at history, so that a delete might reach the application's rows?"""
    return bool(connection.scalar(_IS_REFERENCED, {"table": history.table.oid}))
