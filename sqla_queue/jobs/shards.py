"""Enqueueing in a `ShardedSession`, whose shards each have a queue of their own.

A job must be on the server of the rows that it is about. Only there does it commit with them, and
only there will its handler find them. The session's `shard_chooser` knows nothing of that, so it is
not asked.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import InstanceState

from sqla_queue.errors import TransactionError
from sqla_queue.internals import sessions as internals


def shard_for(session: ShardedSession, rows: Iterable[InstanceState[Any]]) -> Any:
    """The shard of these rows or, if there are none, the only one that the transaction has used."""
    if shards := {row.identity_token for row in rows} - {None}:
        problem, fix = "its rows are on several shards", "Enqueue one job for each shard"
    else:
        shards = internals.shards_in_use(session)
        used = "several shards" if shards else "no shard"
        problem = f"it names no row, and the transaction has used {used}"
        fix = "Pass one of its rows as an argument, or use a session on that shard's own engine"
    if len(shards) != 1:
        raise TransactionError(f"Cannot tell which shard a job or event is for: {problem}. {fix}")
    return shards.pop()
