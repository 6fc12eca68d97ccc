"""A worker's part in adopting what plain SQL has enqueued. See `jobs/adoption.py`."""

from sqlalchemy import select

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.narrowing import check_constraints_at_once
from sqla_queue.jobs import adoption
from sqla_queue.schema.columns import QueueColumns


def adopt_batch(database: ServiceConnection, c: QueueColumns) -> int:
    with database.statement() as connection:
        if not connection.scalar(select(adoption.has_unadopted(c))):
            return 0
    with database.transaction() as connection:
        check_constraints_at_once(connection)
        return adoption.adopt(connection, c)
