"""The result of a step that returns what `enqueue()` or `enqueue_many()` gave it.

That is the usual way to enqueue between steps, and is often a lambda, so it needs no annotation.
"""

from array import array

import msgspec

from sqla_queue.jobs.handles import JobBatch, JobHandle

_MARK = '{"enqueued":'


class _Stored(msgspec.Struct):
    enqueued: bool
    result: JobHandle | list[int]


def encode(value: object) -> str | None:
    """`None` for any other value."""
    if not isinstance(value, JobHandle | JobBatch):
        return None
    result = value if isinstance(value, JobHandle) else list(value)
    return msgspec.json.encode(_Stored(True, result)).decode()


def rebuild(stored: str | None) -> JobHandle | JobBatch | None:
    if not (stored and stored.startswith(_MARK)):
        return None
    result = msgspec.json.decode(stored, type=_Stored).result
    return result if isinstance(result, JobHandle) else JobBatch(array("q", result))
