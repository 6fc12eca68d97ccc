"""Unique jobs: while a job waits under a key, another of that task and key is a duplicate."""

from sqlalchemy import (
    Connection,
    Text,
    select,
    true,
)
from sqlalchemy.exc import DBAPIError

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect, constant
from sqla_queue.db.sqlstate import is_conflict
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.insert import JobValues, insert_jobs, insert_plain
from sqla_queue.schema.columns import JobColumns, per_model


def insert_unless_duplicate(connection: Connection, c: JobColumns, rows: list[JobValues]) -> None:
    try:
        with connection.begin_nested():
            _insert_unique(connection, c, rows)
    except DBAPIError as error:
        if not is_conflict(error):
            raise
        # A deadlock, or a twin that this snapshot cannot see. One job too many is the lesser evil.
        once: dict[tuple[str, str], JobHandle] = {}
        firsts = [row for row in rows if once.setdefault(_unique(row), row[0]) is row[0]]
        insert_plain(connection, c, [(job, row | {"unique_key": None}) for job, row in firsts])
        for row in rows:
            first = once[_unique(row)]
            row[0].id, row[0].duplicate = first.id, first is not row[0]


def _insert_unique(connection: Connection, c: JobColumns, rows: list[JobValues]) -> None:
    statement = insert_jobs(c, delayed="delay_seconds" in rows[0][1], unique=True)
    firsts: dict[tuple[str, str], JobValues] = {}
    for row in rows:
        firsts.setdefault(_unique(row), row)
    # Transactions that take keys in one order cannot deadlock, but serial jobs must keep theirs.
    open_keys = list(firsts) if "serial_key" in rows[0][1] else sorted(firsts)
    ids: dict[tuple[str, str], int] = {}
    inserted: set[JobHandle] = set()
    while open_keys:  # a holder may start between the insert and the look for it
        for task, key, job_id in connection.execute(statement, [firsts[k][1] for k in open_keys]):
            ids[task, key] = job_id
            inserted.add(firsts[task, key][0])
        for started in (False, True):
            if open_keys := [key for key in open_keys if key not in ids]:
                tasks, keys = zip(*open_keys, strict=True)
                holders = connection.execute(
                    _jobs_with_keys(c, started=started),
                    {"wanted_task": tasks, "wanted_key": keys},
                )
                ids.update(((task, key), job_id) for task, key, job_id in holders)
        open_keys = [key for key in open_keys if key not in ids]
    for row in rows:
        row[0].id, row[0].duplicate = ids[_unique(row)], row[0] not in inserted


def _unique(row: JobValues) -> tuple[str, str]:
    return row[1]["task"], row[1]["unique_key"]


@per_model
def _jobs_with_keys(c: JobColumns, *, started: bool) -> AnySelect:
    """The jobs that hold the given unique keys.

    Those that have not started are locked against claims until this transaction ends, so that
    they see what it wrote. The lock is shared: other duplicates don't wait for it.
    """
    wanted = unnest("wanted", {"task": Text(), "key": Text()})
    holder = select(c.task, c.unique_key, c.id).where(
        c.task == wanted.c.task, c.unique_key == wanted.c.key
    )
    if started:
        holder = holder.where(c.unique_until_finished, c.started_at.is_not(None))
    else:
        holder = holder.where(c.started_at.is_(None)).with_for_update(read=True, key_share=True)
    found = holder.limit(constant(1)).lateral("_holder")
    return select(found).select_from(wanted.join(found, true()))
