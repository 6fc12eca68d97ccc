"""Whose fault a failed run was, and what to say of it."""

import random
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING

from sqlalchemy import exc

from sqla_queue.codec.failures import text_of, unwrapped
from sqla_queue.connections.tracking import expire_pool
from sqla_queue.db import citus
from sqla_queue.db.sqlstate import (
    READ_ONLY_TRANSACTION,
    is_conflict,
    is_node_away,
    is_node_down,
    is_rule,
    sqlstate,
)
from sqla_queue.errors import QueueError, TransactionError
from sqla_queue.handling.guard import REFUSAL
from sqla_queue.schema.columns import Key

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction

MOST_FREE_RETRIES = 5


class CommitRefused(TransactionError):
    """Every attempt would end the same way, and would repeat what came before the commit."""


CommitRefused.__name__ = TransactionError.__name__  # which is the name that users know


def commit_refusal(*, may_commit_session: bool) -> CommitRefused:
    if may_commit_session:
        return CommitRefused(f"{REFUSAL}, even with commits=True: call ctx.session.commit()")
    return CommitRefused(
        "A handler cannot commit ctx.session: the worker commits it with the job's completion, "
        "which is what makes its writes happen exactly once. Use flush() instead. For writes that "
        "must outlast a failure, declare the task with commits=True, or divide the work into "
        "steps with ctx.step()"
    )


def explained(error: BaseException, transaction: "JobTransaction") -> BaseException:
    """The error to end the run with, whatever the handler has caught, wrapped or raised instead."""
    found = transaction.verdict
    for cause in () if found else causes(error):
        if isinstance(cause, CommitRefused):
            found = commit_refusal(may_commit_session=transaction.commits)
            found = error if cause is error else found
        elif REFUSAL in text_of(cause) and sqlstate(cause):
            found = commit_refusal(may_commit_session=transaction.commits)
    if found is None or found is error:
        return unwrapped(error, transaction.retry_on.excludes)
    found.__cause__ = error
    return found


def is_free(error: BaseException, transaction: "JobTransaction") -> bool:
    """Was the error the database's doing, so that the attempt shouldn't count?

    A job may itself be what breaks its connection, so an attempt gets only a few free retries.
    """
    if transaction.completion.has_begun and is_conflict(error) and not is_rule(error):
        return True
    if sqlstate(error) == READ_ONLY_TRANSACTION and transaction.engine:
        expire_pool(transaction.engine)  # its pool still leads to the former primary
    if not is_database_trouble(error, transaction):
        return False
    if is_node_down(error):  # claims go on meanwhile, so any number of retries would run out
        return True
    job = transaction.jobs[0]
    return next(_free_retries(transaction.environment, job.key, job.attempt)) < MOST_FREE_RETRIES


def free_retry_delay(error: BaseException) -> float:
    return random.uniform(1, 3) if is_node_down(error) else random.uniform(0, 0.5)


def is_database_trouble(error: BaseException, transaction: "JobTransaction") -> bool:
    is_read_only = sqlstate(error) == READ_ONLY_TRANSACTION
    is_lost = isinstance(error, exc.DBAPIError) and error.connection_invalidated
    is_unreachable = not isinstance(error, QueueError) and any(
        cause is transaction.connect_error for cause in causes(error)
    )
    is_on_citus = bool(transaction.engine and citus.is_known(transaction.engine.dialect))
    is_unreachable |= is_on_citus and is_node_away(error)
    return is_lost or is_unreachable or is_read_only or is_conflict(error)


@lru_cache(maxsize=10_000)
def _free_retries(queue: object, key: Key, attempt: int) -> "count[int]":
    return count()


def causes(error: BaseException) -> Iterator[BaseException]:
    """An error, and all those that it was raised from, during or as a group of."""
    pending, seen = [error], set()
    while pending:
        if id(error := pending.pop()) not in seen:
            seen.add(id(error))
            yield error
            pending += [each for each in (error.__cause__, error.__context__) if each is not None]
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
