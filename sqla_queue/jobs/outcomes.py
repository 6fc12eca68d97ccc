"""Recording how claimed jobs ended, whether each is done or is to be tried again."""

from collections.abc import Sequence
from typing import Protocol

from sqlalchemy import Connection

from sqla_queue.db.precompiled import fetch
from sqla_queue.jobs import finish
from sqla_queue.jobs.fencing import Claim
from sqla_queue.jobs.finish import completion_parameters, count_lost
from sqla_queue.jobs.retry import Requeue, requeue_all
from sqla_queue.schema.columns import QueueColumns


class Outcome(Claim, Protocol):
    result: str | None
    requeue: Requeue | None


def record(connection: Connection, c: QueueColumns, outcomes: Sequence[Outcome]) -> int:
    """Complete or requeue each, and return how many were not accepted."""
    lost = 0
    if done := [each for each in outcomes if each.requeue is None]:
        parameters = completion_parameters(c, done, [each.result for each in done])
        [(finished,)] = fetch(connection, finish.count_completed(c), parameters)
        lost = count_lost(connection, c, done, finished)
    if failed := [each for each in outcomes if each.requeue]:
        requeues = [each.requeue for each in failed if each.requeue]
        lost += len(failed) - len(requeue_all(connection, c, failed, requeues))
    return lost
