"""How many jobs are in each state."""

from sqlalchemy import Connection, Table, func, select

from sqla_queue.schema.columns import JobColumns, QueueColumns
from sqla_queue.status import Status


def counts(connection: Connection, c: QueueColumns, queue: str | None = None) -> dict[Status, int]:
    tables: list[Table] = [c.table, c.history] if isinstance(c, JobColumns) else [c.table]
    totals = dict.fromkeys(Status, 0)
    for table in tables:
        status = table.c[c.status.key]
        statement = select(status, func.count()).where(status.is_not(None)).group_by(status)
        if queue is not None and isinstance(c, JobColumns):
            statement = statement.where(table.c.queue == queue)
        for name, count in connection.execute(statement):
            totals[Status(name)] += count
    return totals
