"""A job between its claim and the write of its outcome."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from datetime import datetime
from typing import Any, Self

import msgspec
from sqlalchemy import ColumnElement, FromClause, Text, case, cast

from sqla_queue.codec.failures import Failure
from sqla_queue.db.expressions import epoch
from sqla_queue.db.keys import labelled_keys
from sqla_queue.jobs.retry import HANDED_BACK, Requeue
from sqla_queue.schema.columns import Key, QueueColumns

_KEY_AT = 8  # after one column of the caller's and seven of `claimed_columns()`


class ClaimedJob(msgspec.Struct, eq=False, gc=False):
    """A job that a worker holds. Only the methods below set its `requeue`."""

    key: Key
    token: int
    queue: str
    task: str
    due: float
    """Its `run_at`, in seconds since the epoch."""
    payload: str
    headers: str | None
    attempt: int
    max_attempts: int
    has_lapsed: bool | None
    """Its last attempt ended by losing its lease, so it may have killed a worker.

    It is `None` on the job's first claim, which spares every claim a column for that.
    """

    schema: str | None = None
    """The schema of its tenant, if the queue has `schemas=`."""
    lane: object = None
    """The job's lane, if its handler takes batches. Lanes tell tenants and limit keys apart."""
    loaded: dict[Any, Any] | None = None
    """The values of its row arguments, if they were loaded before it started."""
    own: tuple[datetime, Mapping[str, Any]] | None = None
    """Its `enqueued_at` and the model's own columns, once they have been asked for."""
    checkpoint: str | None = None
    """Its latest checkpoint as it is stored, which is read along with `own`."""
    conflicts: int = 0
    """How often it has run again within this claim, because a row had changed under it."""
    has_snapshot: bool = False
    """The handler's transaction has a fixed snapshot, as under REPEATABLE READ.

    It could not complete the job if a lease renewal updated the job's row meanwhile.
    """
    renewal: Future[None] | None = None
    """The latest renewal of its lease, which may still be under way."""
    cancelled: bool = False
    """The handler should stop: it was asked to, or the claim is gone."""
    is_ending: bool = False
    """The handler has returned, so there is nothing left to interrupt."""
    progress: str | None = None
    """The progress, as JSON, that the leases service has yet to store."""
    has_progress_aside: bool = False
    """The job's row could not be updated, so its progress goes to the registry from now on."""
    started: float = 0.0
    ended: float = 0.0
    """By `perf_counter()`, if its queue has observers. Of a batch, only the first job has them."""
    reruns: int = 0
    """Like `conflicts`, but a finished step doesn't lower it."""

    # The rest is the outcome. A job that ends with no `requeue` is done.
    result: str | None = None
    requeue: Requeue | None = None
    is_stored: bool = False
    """The outcome was committed with the handler's own session."""
    is_completion_refused: bool = False
    """A rule of the database rejected the completion in the handler's own transaction."""

    @classmethod
    def from_row(cls, row: Sequence[Any], token: int, queue: str) -> Self:
        """From one column of the caller's own, followed by those of `claimed_columns()`."""
        return cls(tuple(row[_KEY_AT:]), token, queue, *row[1:_KEY_AT])

    @classmethod
    def unread(cls, key: Key, token: int) -> Self:
        """A job of a claim whose answer was lost, of which only the key is known."""
        return cls(key, token, "", "of a lost claim", 0.0, "", None, 1, 1, has_lapsed=False)

    @property
    def id(self) -> object:
        return self.key[0] if len(self.key) == 1 else self.key

    @property
    def is_first_run(self) -> bool:
        """If so, it is known to have no steps."""
        return self.has_lapsed is None and not self.conflicts

    def fail(self, failure: Failure, delay: float, *, fatal: bool = False) -> None:
        """Use up this attempt. The job runs again in `delay` seconds, unless it is now dead."""
        self.requeue = Requeue(delay, failure, fatal=fatal)

    def postpone(self, delay: float, failure: Failure | None = None) -> None:
        """Have the job run again in `delay` seconds, without using up an attempt."""
        self.requeue = Requeue(delay, failure, free=True)

    def sleep(self, seconds: float, *, may_be_woken: bool) -> None:
        """Have the job wait in a step, without using up an attempt."""
        self.requeue = Requeue(seconds, free=True, may_be_woken=may_be_woken)

    def hand_back(self) -> None:
        """Return the job to its old place in the queue, without using up an attempt."""
        self.requeue = HANDED_BACK

    def handed_back_copy(self, requeue: Requeue) -> Self:
        """Hand back a copy of a job that still runs, as its handler may yet change the original."""
        return msgspec.structs.replace(self, requeue=requeue, is_stored=False)

    def forget_outcome(self) -> None:
        """Undo what a call of the handler decided, as the call has ended in an error after all."""
        self.result, self.requeue = None, HANDED_BACK if self.cancelled else None
        self.is_ending = False


def claimed_columns(
    c: QueueColumns, task: ColumnElement[str], picked: FromClause
) -> list[ColumnElement[Any]]:
    """What a claim returns: the fields of a `ClaimedJob` from `task` on, then the key."""
    return [
        task.label("task"),
        epoch(c.run_at).label("due"),
        c.payload_text.label("payload"),
        cast(c.headers, Text).label("headers"),
        c.attempts.label("attempt"),
        c.max_attempts.label("max_attempts"),
        case((picked.c.has_run | c.lease_lapsed, c.lease_lapsed)).label("has_lapsed"),
        *labelled_keys(c),
    ]
