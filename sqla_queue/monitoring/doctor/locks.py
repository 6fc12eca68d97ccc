"""Locks on a whole table, which stop the queue and make other checks time out."""

from sqlalchemy import func, select, text

from sqla_queue.db.catalog import locate
from sqla_queue.monitoring.doctor.examination import Examination

# Maintenance also locks whole tables, so a lock is reported only if it lasts this many seconds.
_LONG_LOCK = 1.5
_TABLE_LOCKS = text("""
SELECT virtualtransaction, pid, relation::bigint
FROM pg_locks JOIN pg_database d ON d.oid = database
WHERE datname = current_database() AND granted AND pid IS DISTINCT FROM pg_backend_pid()
  AND relation::bigint = ANY(CAST(:tables AS bigint[]))
  AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')""")


def table_locks(exam: Examination) -> None:
    connection, c = exam.connection, exam.columns
    names = {locate(connection, table).oid: table.name for table in c.tables}
    tables = {"tables": list(names)}
    if not (before := set(connection.execute(_TABLE_LOCKS, tables))):
        return
    connection.execute(select(func.pg_sleep(_LONG_LOCK)))
    for _, pid, table in before.intersection(connection.execute(_TABLE_LOCKS, tables)):
        locker = f"backend {pid}" if pid else "a prepared transaction"
        exam.add_finding(
            "table_locked",
            f"Nothing can be written to {names[table]}, which {locker} has locked",
            f"Let it finish, or end it with SELECT pg_terminate_backend({pid})"
            if pid
            else "Find it in pg_prepared_xacts, and commit it or roll it back",
            critical=True,
        )
