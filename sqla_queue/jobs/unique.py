"""Unique jobs: while a job waits under a key, another of that task and key is a duplicate.

A partial unique index, in `schema/indexes.py`, covers the jobs that have not started, or with
`unique_until="finished"` those that have not ended. The INSERT skips duplicates with ON CONFLICT DO
NOTHING, and their handles get the id of the existing job.
"""

from sqlalchemy import Connection, FromClause, Text, Update, select, true
from sqlalchemy.exc import DBAPIError

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, AnySelect, constant, update_queue
from sqla_queue.db.sqlstate import is_conflict
from sqla_queue.jobs.claim import is_picked, pick
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.insert import DELAY, JobValues, insert_jobs, insert_plain
from sqla_queue.schema.columns import JobColumns, per_model


def insert_unless_duplicate(connection: Connection, c: JobColumns, rows: list[JobValues]) -> None:
    try:
        with connection.begin_nested():
            _insert_unique(connection, c, rows)
    except DBAPIError as error:
        if not is_conflict(error):
            raise
        # The INSERT deadlocked, or met a duplicate that this transaction's snapshot cannot see.
        # Running a job twice is better than failing the application's transaction, so the jobs are
        # inserted without their keys.
        once: dict[tuple[str, str], JobHandle] = {}
        firsts = [row for row in rows if once.setdefault(_unique(row), row[0]) is row[0]]
        insert_plain(connection, c, [(job, row | {"unique_key": None}) for job, row in firsts])
        for row in rows:
            first = once[_unique(row)]
            row[0].id, row[0].duplicate = first.id, first is not row[0]


def _insert_unique(connection: Connection, c: JobColumns, rows: list[JobValues]) -> None:
    statement = insert_jobs(c, delayed=DELAY in rows[0][1], unique=True)
    firsts: dict[tuple[str, str], JobValues] = {}
    for row in rows:
        firsts.setdefault(_unique(row), row)
    # Inserting keys in sorted order keeps two transactions from deadlocking. Serial jobs are the
    # exception, since they run in the order of their ids.
    open_keys = list(firsts) if "serial_key" in rows[0][1] else sorted(firsts)
    ids: dict[tuple[str, str], int] = {}
    inserted: set[JobHandle] = set()
    # The job that has a key may start, and so free it, between our INSERT and our search for that
    # job. The INSERT is then tried again.
    while open_keys:
        for task, key, job_id in connection.execute(statement, [firsts[k][1] for k in open_keys]):
            ids[task, key] = job_id
            inserted.add(firsts[task, key][0])
        for started in (False, True):
            if open_keys := [key for key in open_keys if key not in ids]:
                tasks, keys = zip(*open_keys, strict=True)
                existing = connection.execute(
                    _jobs_with_keys(c, started=started),
                    {"wanted_task": tasks, "wanted_key": keys},
                )
                ids.update(((task, key), job_id) for task, key, job_id in existing)
        open_keys = [key for key in open_keys if key not in ids]
    for row in rows:
        row[0].id, row[0].duplicate = ids[_unique(row)], row[0] not in inserted


@per_model
def _jobs_with_keys(c: JobColumns, *, started: bool) -> AnySelect:
    """The jobs that hold the given unique keys.

    Those that have not started are locked against claims until this transaction ends, so that
    they see what it wrote. The lock is shared: other duplicates don't wait for it.
    """
    wanted = unnest("wanted", {"task": Text(), "key": Text()})
    job = select(c.task, c.unique_key, c.id).where(
        c.task == wanted.c.task, c.unique_key == wanted.c.key
    )
    if started:
        job = job.where(c.unique_until_finished, c.started_at.is_not(None))
    else:
        job = job.where(c.started_at.is_(None)).with_for_update(read=True, key_share=True)
    found = job.limit(constant(1)).lateral("_existing")
    return select(found).select_from(wanted.join(found, true()))


def _unique(row: JobValues) -> tuple[str, str]:
    return row[1]["task"], row[1]["unique_key"]


def free_keys(c: JobColumns, lanes: FromClause) -> Update:
    """Let the first jobs of the given lanes count as started, which frees their unique keys.

    Each duplicate locks the job against claims until it commits. If such transactions keep
    overlapping, the job would otherwise never run.
    """
    first = pick(c, lanes, [], constant(100), despite_duplicates=True)
    holds_key = (c.unique_key.is_not(None), c.started_at.is_(None))
    return update_queue(c, {c.started_at: NOW}).where(is_picked(c, first), *holds_key)
