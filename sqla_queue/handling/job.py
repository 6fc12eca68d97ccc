"""A job between its claim and the write of its outcome."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
from sqlalchemy import ColumnElement, Text, cast

from sqla_queue.db.expressions import epoch
from sqla_queue.db.keys import labelled_keys
from sqla_queue.jobs.retry import Requeue
from sqla_queue.schema.columns import Key, QueueColumns

_KEY_AT = 8  # after one column of the caller's and seven of `claimed_columns()`


class ClaimedJob(msgspec.Struct, eq=False, gc=False):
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
    has_lapsed: bool

    lane: object = None
    """For a batch handler's job, what tells its tenant and its limit from those of others."""
    loaded: dict[Any, Any] | None = None
    """The values of its row arguments, if they were loaded before it started."""
    conflicts: int = 0
    """How often it has run again within this claim, because a row had changed under it."""
    has_snapshot: bool = False
    """Its transaction could not complete the job if a heartbeat updated the job's row."""
    cancelled: bool = False
    """The handler should stop: it was asked to, or the claim is gone."""
    is_ending: bool = False
    """The handler has returned, so there is nothing left to interrupt."""
    progress: str | None = None
    """JSON that the next heartbeat is to store."""
    has_progress_aside: bool = False
    """Its row was locked, so its progress goes to the registry from now on."""

    # The outcome. With no setback, the job is done.
    result: str | None = None
    requeue: Requeue | None = None
    is_stored: bool = False
    """The outcome was committed with the handler's own session."""

    @classmethod
    def from_row(cls, row: Sequence[Any], token: int, queue: str) -> Self:
        """From one column of the caller's own, followed by those of `claimed_columns()`."""
        return cls(tuple(row[_KEY_AT:]), token, queue, *row[1:_KEY_AT])

    @property
    def id(self) -> object:
        return self.key[0] if len(self.key) == 1 else self.key


def claimed_columns(c: QueueColumns, task: ColumnElement[str]) -> list[ColumnElement[Any]]:
    """What a claim returns: the fields of a `ClaimedJob` from `task` on, then the key."""
    return [
        task.label("task"),
        epoch(c.run_at).label("due"),
        c.payload_text.label("payload"),
        cast(c.headers, Text).label("headers"),
        c.attempts.label("attempt"),
        c.max_attempts.label("max_attempts"),
        c.lease_lapsed.label("has_lapsed"),
        *labelled_keys(c),
    ]
