"""Enqueueing in a `ShardedSession`, whose shards each have a queue of their own.

A job must be on the server of the rows that it is about. Only there does it commit with them, and
only there will its handler find them. The session's `shard_chooser` knows nothing of that, so it is
not asked.
"""

from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy.ext.horizontal_shard import ShardedSession

from sqla_queue.errors import TransactionError
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs.handles import JobHandle

_shard_of_job: WeakKeyDictionary[JobHandle, Any] = WeakKeyDictionary()


def shard_for(session: ShardedSession, entry: Any) -> Any:
    """The shard of a buffer entry's rows and parents, or else the only one in the transaction."""
    shards = {row.identity_token for row in entry.rows}
    if is_job := hasattr(entry, "handle"):
        # On another shard, a parent's id would name some other job.
        parents = (each for each in entry.template.after if isinstance(each, JobHandle))
        shards.update(map(_shard_of_job.get, parents))
    if shards := shards - {None}:
        problem = "its rows, or the jobs that it waits for, are on several shards"
        fix = "Enqueue one job for each shard"
    else:
        shards = internals.shards_in_use(session)
        used = "several shards" if shards else "no shard"
        problem = f"it names no row, and the transaction has used {used}"
        fix = "Pass one of its rows as an argument, or use a session on that shard's own engine"
    if len(shards) != 1:
        raise TransactionError(f"Cannot tell which shard a job or event is for: {problem}. {fix}")
    [shard] = shards
    if is_job:
        _shard_of_job[entry.handle] = shard
    return shard
