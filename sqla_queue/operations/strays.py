"""History rows that no partition will take with it when it expires."""

from sqlalchemy import Connection, any_, delete, func, select, text

from sqla_queue.operations.partitions import History
from sqla_queue.operations.retention import DAY, Span, moment
from sqla_queue.schema.columns import JobColumns

DELETE_BATCH = 5_000

_IS_REFERENCED = text("""
SELECT EXISTS (
    SELECT FROM pg_constraint
    WHERE confrelid = :table
       OR confrelid IN (SELECT inhrelid FROM pg_inherits WHERE inhparent = :table)
)""")


def spans(connection: Connection, history: History, most: int) -> list[Span]:
    """The partitions that would empty the default one, or none if it has over `most` rows."""
    if history.default is None:
        return []
    width, cutoff = history.retention.width, history.retention.expired_before(history.now)
    found = connection.exec_driver_sql(
        f"SELECT min(at), max(at), count(*) FROM (SELECT date_part('epoch', finished_at) AS at "
        f"FROM {history.default.sql} LIMIT {most + 1}) AS strays GROUP BY floor(at / {width})",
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


def delete_expired(connection: Connection, c: JobColumns, history: History) -> int:
    """Delete a batch of rows, which takes no more rights than working jobs does.

    An expired partition is left for a day, to a role that can drop it.
    """
    cutoff = history.retention.slot(history.retention.expired_before(history.now)).lower
    awaiting_drop = [each.span.lower for each in history.expired if each.span.upper > cutoff - DAY]
    cutoff = min([cutoff, *awaiting_drop])
    if cutoff <= 0:
        return 0
    is_expired = c.history.c.finished_at < moment(cutoff)
    batch = select(c.history.c.id).where(is_expired).limit(DELETE_BATCH).correlate(None)
    in_batch = c.history.c.id == any_(func.array(batch.scalar_subquery()))
    return connection.execute(delete(c.history).where(is_expired, in_batch)).rowcount


def is_referenced(connection: Connection, history: History) -> bool:
    """Does a foreign key point at history, so that a delete might reach the application's rows?"""
    return bool(connection.scalar(_IS_REFERENCED, {"table": history.table.oid}))
