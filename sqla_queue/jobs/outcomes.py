"""Recording how claimed jobs ended, whether each is done or is to be tried again."""

from collections.abc import Sequence
from typing import Protocol

from sqlalchemy import Connection

from sqla_queue.jobs import finish
from sqla_queue.jobs.fencing import Claim
from sqla_queue.jobs.finish import count_lost
from sqla_queue.jobs.retry import Requeue, requeue_all
from sqla_queue.schema.columns import QueueColumns


class Outcome(Claim, Protocol):
    result: str | None
    requeue: Requeue | None


def record(connection: Connection, c: QueueColumns, outcomes: Sequence[Outcome]) -> int:
    """Complete or requeue each job, and return how many had lost their claim."""
    lost = 0
    if done := [each for each in outcomes if each.requeue is None]:
        finished = finish.complete_and_count(connection, c, done, [each.result for each in done])
        lost = count_lost(connection, c, done, finished)
    if failed := [each for each in outcomes if each.requeue]:
        requeues = [each.requeue for each in failed if each.requeue]
        lost += len(failed) - len(requeue_all(connection, c, failed, requeues))
    return lost
