"""What becomes of the jobs of a worker process that has crashed."""

from collections.abc import Sequence

from sqlalchemy import Connection, Update, and_, true

from sqla_queue.codec.failures import Failure
from sqla_queue.db.expressions import update_queue
from sqla_queue.jobs.fencing import Claim, claim_parameters, fenced, held_claims
from sqla_queue.jobs.retry import Requeue, is_last_attempt, requeue_all
from sqla_queue.schema.columns import Key, QueueColumns, per_model
from sqla_queue.status import Status


def requeue_crashed(
    connection: Connection, c: QueueColumns, claims: Sequence[Claim], cause: str
) -> dict[Key, Status]:
    """Any of the jobs may have caused the crash, so all are treated as having lost a lease.

    A last attempt is therefore given back, unless the job already ran in isolation.
    """
    marked = connection.execute(_mark(c), claim_parameters(c, claims))
    spared = {position for position, is_spared in marked if is_spared}
    failure = Failure.of(f"{cause} while it held this job")
    requeues = [Requeue(None, failure, free=at in spared) for at in range(1, len(claims) + 1)]
    return requeue_all(connection, c, claims, requeues)


@per_model
def _mark(c: QueueColumns) -> Update:
    held = held_claims(c)
    lapsed = update_queue(c, {c.lease_lapsed: true()}).where(fenced(c, held))
    return lapsed.returning(held.c.position, and_(is_last_attempt(c), ~c.isolated))
