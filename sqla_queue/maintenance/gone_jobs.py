"""Deleting what belongs to jobs that are neither live nor in history any more, such as steps.

History loses whole partitions at once, so nothing can delete them along with their jobs. The same
search wakes a job whose message has come, if an older worker has dropped the signal for that.
"""

from itertools import accumulate

from sqlalchemy import BigInteger, Connection, Double, Table, bindparam, exists, func, select

from sqla_queue.db.arrays import unnest
from sqla_queue.db.catalog import may_hide_rows
from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch
from sqla_queue.db.keys import looks_up
from sqla_queue.jobs import belongings, waking
from sqla_queue.maintenance.retention import Retention
from sqla_queue.schema.columns import JobColumns, per_model

BATCH = 5_000
"""The index entries that one call reads in each table."""
MOST_BYTES = 32 * 2**20
"""The large arguments that one call deletes, as the time that this takes grows with their size."""


class Search:
    """Goes through the jobs that have belongings by id, a bounded batch at a time."""

    def __init__(self, c: JobColumns) -> None:
        self._columns = c
        self._positions: dict[Table, int] = {}
        """Where this round goes on in each table, unless it has reached the end."""
        self.deleted = 0
        """For how many jobs the latest call deleted something."""
        self.is_unsure = False
        """Whether it deleted nothing because the jobs may only be hidden from this role."""

    def step(self, connection: Connection, retention: Retention) -> bool:
        """Search one batch, and return whether this round has more."""
        # A job stays until its whole partition has expired. A busy queue adds jobs to that stretch
        # faster than a worker passes them, so a round that entered it would never end.
        longest = retention.period + retention.width if retention.period else 0
        c, going_on, gone, ready = self._columns, {}, set(), set()
        for table, after in (self._positions or dict.fromkeys(belongings.tables(c), 0)).items():
            found = connection.execute(_next_jobs(c, table), {"after": after}).all()
            before = accumulate((row.size if row.age is None else 0 for row in found), initial=0)
            rows = [row for row, size in zip(found, before, strict=False) if size < MOST_BYTES]
            gone |= {row.id for row in rows if row.age is None}
            ready |= {row.id for row in rows if row.is_ready}
            # Ids rise with time, so no job after these is sure to have left history.
            are_young = table is not c.messages and all(r.age and r.age < longest for r in rows)
            is_full = len(rows) < len(found) or sum(row.entries for row in rows) == BATCH
            if is_full and not are_young:
                going_on[table] = rows[-1].id
        tables = (c.table, c.history) if gone else ()
        self.is_unsure = any(may_hide_rows(connection, each) for each in tables)
        if self.is_unsure:
            gone.clear()
        if gone:
            connection.execute(_forget(c), {"gone_id": sorted(gone)})
        if ready:
            waking.signal(connection, c, sorted(ready))
        self._positions, self.deleted = going_on, len(gone)
        return bool(going_on)


@per_model
def _next_jobs(c: JobColumns, table: Table) -> AnySelect:
    """Select the next job ids in `table`, each with the job's age, which is NULL if it is gone."""
    job_id, past = table.c.job_id, c.history.c
    is_next = job_id > bindparam("after", type_=BigInteger)
    size = func.pg_column_size(table.c.payload) if table is c.arguments else constant(0)
    following = select(job_id, size.label("size")).where(is_next).order_by(job_id)
    entries = following.limit(constant(BATCH)).subquery()
    sums = (func.count().label("entries"), func.sum(entries.c.size).label("size"))
    jobs = select(entries.c.job_id.label("id"), *sums)
    found = jobs.group_by(entries.c.job_id).subquery("_jobs")
    live = select(c.enqueued_at).where(looks_up(c.id, found.c.id))
    # A row that plain SQL has put in history may lack the first time.
    ended = select(func.coalesce(past.enqueued_at, past.finished_at)).where(past.id == found.c.id)
    enqueued_at = func.coalesce(live.scalar_subquery(), ended.limit(constant(1)).scalar_subquery())
    age = (epoch(NOW) - epoch(enqueued_at)).cast(Double).label("age")
    is_ready = exists(live.where(waking.is_ready(c)).offset(constant(0))).label("is_ready")
    return select(found, age, is_ready).order_by(found.c.id)


@per_model
def _forget(c: JobColumns) -> AnySelect:
    gone = select(unnest("gone", {"id": BigInteger()}).c.id).cte("_gone_jobs")
    forgotten = belongings.forgetting(gone.c.id, belongings.tables(c))
    return select(func.count()).select_from(gone).add_cte(*forgotten)
